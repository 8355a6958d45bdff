"""The casting rules that every patch follows."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from dtype_autofix.tensors import tracing

HALVES = (torch.float16, torch.bfloat16)
FLOATS = (*HALVES, torch.float32, torch.float64)
"""Not float8, whose tensors mean nothing without their scales."""
INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)

TOO_LARGE = "the cast would turn finite values into inf."


def is_plain(value: Any) -> bool:
    """Subclasses (quantized, sharded, nested) have dtype rules of their own, so no patch touches them."""
    if type(value) is not Tensor and type(value) is not torch.nn.Parameter and not tracing.is_symbolic(value):
        return False
    # Dynamo meets no strided nested tensors, and asking would leave a node in its graph.
    return value.layout is torch.strided and (tracing.dynamo_is_tracing() or not value.is_nested)


def is_float(value: Any) -> bool:
    return is_plain(value) and value.dtype in FLOATS


def loses_precision(source: torch.dtype, target: torch.dtype) -> bool:
    if source is target or source not in FLOATS:
        return False
    return target is not torch.float64 and not (target is torch.float32 and source in HALVES)


def can_overflow(source: torch.dtype, target: torch.dtype) -> bool:
    return loses_precision(source, target) and source is not torch.float16


def cast(tensor: Tensor, dtype: torch.dtype) -> Tensor | None:
    """Cast between floats. None if that makes a finite value infinite."""
    result = tensor.to(dtype)
    if not can_overflow(tensor.dtype, dtype):
        return result
    # A finite sum settles nearly every call in one pass.
    total = None if tracing.values_are_hidden(result) else tracing.read(result.detach().sum())
    if total is not None and math.isfinite(total):
        return result
    return tracing.provided((result.isinf() == tensor.isinf()).all(), result, TOO_LARGE)


def if_zeros_and_ones(tensor: Tensor, otherwise: str) -> Tensor | None:
    if tensor.dtype is torch.bool:
        return tensor
    return tracing.provided(((tensor == 0) | (tensor == 1)).all(), tensor, otherwise)
