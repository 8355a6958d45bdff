"""Keeps the package's frames out of torch.compile, which would add graphs of them to a healthy program.

This module imports no torch. Nothing can be compiled before dynamo is imported, and until then it has nothing to do.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import CodeType, ModuleType
from typing import Any, TypeVar

from dtype_autofix.core import engine
from dtype_autofix.core.gates import has_release

_Function = TypeVar("_Function")


def _cannot_be_tracing_yet() -> bool:
    return False


is_tracing: Callable[[], bool] = _cannot_be_tracing_yet
"""True only in code that dynamo is reading, and not in what it calls for real."""
_set_eval_frame: Any = None
_skip_code: Any = None
_skipped: list[CodeType] = []


def call_without_dynamo(function: Any, *args: Any) -> Any:
    if _set_eval_frame is None or is_tracing():
        return function(*args)
    previous = _set_eval_frame(None)
    try:
        return function(*args)
    finally:
        _set_eval_frame(previous)


def skip_frames_of(function: _Function) -> _Function:
    """For a function that healthy calls reach with dynamo's frame hook on."""
    _skipped.append(code := function.__code__)  # type: ignore[attr-defined]
    if _skip_code:
        _skip_code(code)
    return function


def breaks_the_graph(function: _Function) -> _Function:
    """The mark that torch.compiler.disable leaves, without the seconds that importing dynamo takes."""
    function._torchdynamo_disable = True  # type: ignore[attr-defined]
    return function


def runs_when_traced(function: _Function) -> _Function:
    """The mark of torch.compiler.assume_constant_result: dynamo calls the function, and keeps its result."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def translator() -> Any:
    """Dynamo's reader of bytecode, while it is compiling in this thread."""
    converter = sys.modules.get("torch._dynamo.symbolic_convert")
    return getattr(getattr(converter, "tls", None), "current_tx", None)


def backend() -> str | None:
    """The name of the backend of the torch.compile that is running in this thread, if one is."""
    running = translator()
    return running and str(getattr(running.output.compiler_fn, "__name__", ""))


def keeps_torchs_kernels() -> bool:
    """Inductor writes its own kernels for all but products, convolutions and attention, and they take any mix."""
    return backend() != "inductor"


def forget_compiled_code() -> None:
    """Have every compiled function compiled again at its next call."""
    if dynamo := sys.modules.get("torch._dynamo"):
        (dynamo.reset_code_caches if has_release("torch", ">=2.3") else dynamo.reset)()


def _adopt(dynamo: ModuleType) -> None:
    global is_tracing, _set_eval_frame, _skip_code
    torch = sys.modules["torch"]
    _skip_code = dynamo.eval_frame.skip_code
    for code in (call_without_dynamo.__code__, *_skipped):
        _skip_code(code)
    is_tracing = getattr(getattr(torch, "compiler", None), "is_dynamo_compiling", None) or dynamo.is_compiling
    _set_eval_frame = torch._C._dynamo.eval_frame.set_eval_frame


engine.when_imported("torch._dynamo", _adopt)
