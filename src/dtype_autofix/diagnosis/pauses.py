"""Takes the dispatch mode off where torch compiles. Under a mode, that code would run eagerly, with other bits."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from dtype_autofix.context import dynamo
from dtype_autofix.core.gates import has_release
from dtype_autofix.diagnosis import mode
from dtype_autofix.intercept.calls import AFTER, BEFORE, Call, Plan
from dtype_autofix.recording.session import Session

Pause = Callable[[], Callable[[], Any]]
"""It stops the watching, and returns a function that resumes it."""


def pause_where_needed(session: Session, pause: Pause) -> None:
    session.when_imported("torch._dynamo", functools.partial(_pause_in_compiled_code, session, pause))
    session.when_imported(
        "torch.export", lambda module: session.add(module, "export", BEFORE, lambda call: Plan(cleanup=pause()))
    )
    # It prints the graph, and under a mode torch cannot print a constant that was a Python number.
    session.add(torch.jit._trace, "_check_trace", BEFORE, lambda call: Plan(cleanup=mode.leave()))
    if has_release("torch", "<2.5"):  # These cannot give another class to a tensor that has been through a mode.
        session.add(torch.Tensor, "as_subclass", BEFORE, lambda call: Plan(cleanup=mode.leave()))


def _pause_in_compiled_code(session: Session, pause: Pause, module: ModuleType) -> None:
    kind = module.eval_frame.OptimizeContext
    if has_release("torch", "<2.2"):
        session.add(kind, "__init__", AFTER, functools.partial(_add_pause_to_the_context, pause))
        return
    hook, changed = functools.partial(_PauseInDynamo, pause), WeakIdKeyDictionary()

    def hooks_with_the_pause(context: Any) -> list[Any]:
        hooks = vars(context)["enter_exit_hooks"]
        if hook not in hooks:
            hooks.append(hook)
            changed[context] = hooks
        return hooks

    def set_hooks(context: Any, hooks: list[Any]) -> None:
        vars(context)["enter_exit_hooks"] = hooks

    session.on_close(lambda: [hooks.remove(hook) for hooks in list(changed.values())])
    # A property also reaches the functions that were compiled before the session began.
    session.replace(kind, "enter_exit_hooks", property(dynamo.skip_frames_of(hooks_with_the_pause), set_hooks))


class _PauseInDynamo:
    def __init__(self, pause: Pause) -> None:
        self._resume = pause()

    def __call__(self) -> None:
        self._resume()

    def __del__(self) -> None:
        """After resuming, dynamo puts back the dispatch keys of the pause. It drops this object later than that."""
        mode.leave()()


def _add_pause_to_the_context(pause: Pause, call: Call) -> None:
    context = call.args[0]
    context.extra_ctx_ctor = functools.partial(_paused_with, pause, context.extra_ctx_ctor)


@contextlib.contextmanager
def _paused_with(pause: Pause, other: Callable[[], Any]) -> Iterator[None]:
    resume = dynamo.call_without_dynamo(pause)  # Dynamo is already on, and would compile these.
    try:
        with other():
            yield
    finally:
        dynamo.call_without_dynamo(resume)
