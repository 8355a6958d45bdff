"""Puts the dispatch mode on every thread of this process, and takes it off where torch compiles."""

from __future__ import annotations

import atexit
import contextlib
import functools
import os
import threading
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from dtype_autofix.advice import crashes
from dtype_autofix.context import dynamo
from dtype_autofix.core import engine, events, registry
from dtype_autofix.core.gates import has_release
from dtype_autofix.diagnose import causes, constructors, findings, loaders, mode, optimizer_state, origins, scalers
from dtype_autofix.intercept import faults, targets
from dtype_autofix.intercept.calls import AFTER, BEFORE, Call, Plan

_COMPILED = "code under torch.compile or torch.export"


@functools.cache
def watch_this_process() -> None:
    if has_release("torch", "<2.0"):
        findings.cannot_watch("a torch before 2.0")
        return
    findings.record(process=os.getpid())
    if threading.current_thread() is not threading.main_thread():
        findings.cannot_watch("the threads that began before another one imported torch")
    events.fault_subscribers.append(findings.add_warning)
    faults.operand_subscribers.append(origins.tell_for_repair)
    crashes.error_subscribers.extend([lambda *_: causes.tell_all(), origins.tell_for_error])
    for part in scalers, optimizer_state, loaders, constructors:
        part.watch()
    targets.add_internal_hook(threading.Thread, "_bootstrap_inner", BEFORE, lambda call: Plan(cleanup=mode.enter()))
    engine.when_imported("torch._dynamo", _pause_in_compiled_code)
    engine.when_imported("torch.export", _pause_in_export)
    atexit.register(mode.enter())
    findings.at_the_end(causes.tell_all)
    if registry.current_settings().has_shadows:
        from dtype_autofix.diagnose.precision import audit

        audit.start()


def _pause() -> Callable[[], Any]:
    """Under a mode, torch would run compiled code eagerly, which gives other bits."""
    findings.cannot_watch(_COMPILED)
    resumes = [mode.leave(), *([mode.shadows.pause()] if mode.shadows else [])]
    return lambda: [resume() for resume in resumes]


class _PauseInDynamo:
    def __init__(self) -> None:
        self._resume = _pause()

    def __call__(self) -> None:
        self._resume()

    def __del__(self) -> None:
        """After resuming, dynamo puts back the dispatch keys of the pause. It drops this object later than that."""
        mode.leave()()


def _pause_in_compiled_code(module: ModuleType) -> None:
    targets.add_internal_hook(module.eval_frame.OptimizeContext, "__init__", AFTER, _add_pause)


def _add_pause(call: Call) -> None:
    context = call.args[0]
    if hasattr(context, "enter_exit_hooks"):
        context.enter_exit_hooks.append(_PauseInDynamo)
    else:  # Before torch 2.2.
        context.extra_ctx_ctor = functools.partial(_paused_with, context.extra_ctx_ctor)


@contextlib.contextmanager
def _paused_with(other: Callable[[], Any]) -> Iterator[None]:
    resume = dynamo.call_without_dynamo(_pause)  # Dynamo is already on, and would compile these.
    try:
        with other():
            yield
    finally:
        dynamo.call_without_dynamo(resume)


def _pause_in_export(module: ModuleType) -> None:
    targets.add_internal_hook(module, "export", BEFORE, lambda call: Plan(cleanup=_pause()))
