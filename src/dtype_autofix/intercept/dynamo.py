"""Keeps the package's frames out of torch.compile, which would add graphs of them to a healthy program.

This module imports no torch. Nothing can be compiled before dynamo is imported, and until then it has nothing to do.
"""

from __future__ import annotations

import sys
from types import CodeType, ModuleType
from typing import Any, TypeVar

from dtype_autofix.core import engine

_Function = TypeVar("_Function")

is_tracing: Any = bool
_set_eval_frame: Any = None
_skip_code: Any = None
_skipped: list[CodeType] = []


def outside(function: Any, *args: Any) -> Any:
    """Call `function` with dynamo's frame hook off."""
    if _set_eval_frame is None or is_tracing():
        return function(*args)
    previous = _set_eval_frame(None)
    try:
        return function(*args)
    finally:
        _set_eval_frame(previous)


def skip_frames_of(function: Any) -> None:
    _skipped.append(function.__code__)
    if _skip_code:
        _skip_code(function.__code__)


def breaks_the_graph(function: _Function) -> _Function:
    """The mark that torch.compiler.disable leaves, without the seconds that importing dynamo takes."""
    function._torchdynamo_disable = True  # type: ignore[attr-defined]
    return function


def runs_when_traced(function: _Function) -> _Function:
    """The mark of torch.compiler.assume_constant_result: dynamo calls the function, and keeps its result."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def _adopt(dynamo: ModuleType) -> None:
    global is_tracing, _set_eval_frame, _skip_code
    torch = sys.modules["torch"]
    _skip_code = dynamo.eval_frame.skip_code
    for code in (outside.__code__, *_skipped):
        _skip_code(code)
    is_tracing = getattr(getattr(torch, "compiler", None), "is_dynamo_compiling", None) or dynamo.is_compiling
    _set_eval_frame = torch._C._dynamo.eval_frame.set_eval_frame


engine.when_imported("torch._dynamo", _adopt)
