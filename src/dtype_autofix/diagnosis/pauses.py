"""Takes the dispatch mode off where it would change the program. Compiled code, for one, would run eagerly."""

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
from dtype_autofix.diagnosis.plain_tensors import is_plain
from dtype_autofix.diagnosis.subclasses import SubclassConstructors
from dtype_autofix.intercept.calls import AFTER, BEFORE, Call, Plan
from dtype_autofix.recording.findings import Gap
from dtype_autofix.recording.session import Session

Pause = Callable[[], Callable[[], Any]]
"""It stops the watching, and returns a function that resumes it."""


def pause_where_needed(session: Session, pause_for: Callable[[Gap], Callable[[], Any]]) -> None:
    constructors = SubclassConstructors(session)

    def pause() -> Callable[[], Any]:
        resumes = pause_for(Gap.COMPILED_CODE), constructors.pause()
        return lambda: [resume() for resume in resumes]

    session.when_imported("torch._dynamo", functools.partial(_pause_in_compiled_code, session, pause))
    session.when_imported(
        "torch.export", lambda module: session.add(module, "export", BEFORE, lambda call: Plan(cleanup=pause()))
    )
    for module in torch.cuda, torch.cuda.graphs:  # Its warm-up runs backward on unwritten memory.
        session.add(module, "make_graphed_callables", BEFORE, lambda call: Plan(cleanup=pause_for(Gap.CUDA_GRAPHS)))
    # It prints the graph, and under a mode torch cannot print a constant that was a Python number.
    session.add(torch.jit._trace, "_check_trace", BEFORE, lambda call: Plan(cleanup=mode.leave()))
    parameters = "log_probs targets input_lengths target_lengths"
    session.add_to_builtins(torch, {"ctc_loss": parameters}, BEFORE, _list_the_lengths, lambda *_, **__: mode.is_on())


def is_capturing() -> bool:
    """Whether a CUDA graph is being captured, which a read would spoil."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def may_read_values() -> bool:
    """A tracer would record the read, a transform such as vmap would wrap it, and it spoils a capture."""
    is_traced = torch._C._is_tracing() or torch._C._are_functorch_transforms_active()
    return mode.is_on() and not (is_traced or is_capturing())


def is_in_a_compiled_backward() -> bool:
    """No hook of dynamo's runs there. A check would allocate in the memory pool of the model's CUDA graph."""
    return type(torch._C._current_autograd_node()).__name__ == "CompiledFunctionBackward"


def _list_the_lengths(call: Call) -> Plan | None:
    """torch turns lengths on the CPU into lists. Under a mode it leaves that out, and then refuses their device."""
    lengths = {name: call.get(name) for name in call.names[2:]}
    if not all(map(is_plain, lengths.values())) or {each.device for each in lengths.values()} == {
        call.get("log_probs").device
    }:
        return None
    if any(each.is_floating_point() for each in lengths.values()):  # torch refuses those.
        return None
    return Plan(call=call.replace({name: each.flatten().tolist() for name, each in lengths.items()}))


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
