"""Keeps repairs right, and healthy programs the same, under torch's compilers and tracers."""

from __future__ import annotations

from typing import Any

import torch
from packaging.version import Version
from torch import Tensor

from dtype_autofix.wrapping import Function, housed_with

RELEASE = Version(torch.__version__).release
if RELEASE >= (2, 3):
    dynamo_is_tracing = torch.compiler.is_dynamo_compiling
else:  # DeepSpeed and adapters also run on torch 1, which has no compiler.
    dynamo_is_tracing = getattr(torch._utils, "is_compiling", lambda: False)
# Older releases of inductor drop _assert_async without a word.
_GRAPHS_KEEP_ASSERTIONS = RELEASE >= (2, 13)


def _require(condition: Tensor, message: str) -> Tensor:
    if not condition:
        raise RuntimeError(message)
    return condition.clone()


if not _GRAPHS_KEEP_ASSERTIONS:
    _library = torch.library.Library("dtype_autofix", "DEF")
    _library.define("require(Tensor condition, str message) -> Tensor")
    _library.impl("require", _require, "CompositeExplicitAutograd")
    _library.impl("require", lambda condition, message: torch.empty_like(condition), "Meta")


def is_symbolic(tensor: Tensor) -> bool:
    return type(tensor).__name__ in ("FakeTensor", "FunctionalTensor")


def values_are_hidden(tensor: Tensor) -> bool:
    return (
        dynamo_is_tracing()
        or is_symbolic(tensor)
        or tensor.is_meta
        or (tensor.is_cuda and torch.cuda.is_current_stream_capturing())
    )


def provided(condition: Tensor, value: Tensor, otherwise: str) -> Tensor | None:
    """`value` if a repair's precondition holds, else None. A graph cannot branch, so there it raises as it runs."""
    if not values_are_hidden(condition):
        return value if read(condition) else None
    if _GRAPHS_KEEP_ASSERTIONS:
        torch._assert_async(condition, "dtype-autofix: " + otherwise)  # Without a message, inductor drops it.
        return value
    if not (dynamo_is_tracing() or is_symbolic(condition) or condition.is_meta):
        return None  # A CUDA graph is being captured, and cannot wait for the answer.
    # The product keeps the check from being removed as dead code.
    return value * torch.ops.dtype_autofix.require(condition, "dtype-autofix: " + otherwise)


def read(scalar: Tensor) -> Any:
    """None under vmap and make_fx, which have values but do not let them steer a program."""
    try:
        return scalar.item()
    except RuntimeError:
        return None


def no_frame_of_its_own(helper: Function, host: Function) -> Function:
    """Let a wrapper of `host` call `helper` from code that torch.compile leaves uncompiled.

    Dynamo would otherwise compile the helper as a frame of its own, which adds graphs to a healthy program.
    """
    is_tracing, set_eval_frame = dynamo_is_tracing, torch._C._dynamo.eval_frame.set_eval_frame

    def call(*args: Any) -> Any:
        if is_tracing():
            return helper(*args)
        previous = set_eval_frame(None)
        try:
            return helper(*args)
        finally:
            set_eval_frame(previous)

    return housed_with(host, call)
