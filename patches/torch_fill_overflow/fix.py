"""Replaces a hugely negative fill value with the minimum of the tensor's dtype."""

from __future__ import annotations

import math
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import torch

from dtype_autofix import notices
from dtype_autofix.tensors import casting, operators, tracing
from dtype_autofix.tensors.calls import Call
from dtype_autofix.wrapping import Change

from . import PATCH

# The fill value comes last.
_FILLS = {
    **dict.fromkeys(["masked_fill", "Tensor.masked_fill", "Tensor.masked_fill_"], ("input", "mask", "value")),
    **dict.fromkeys(["index_fill", "Tensor.index_fill", "Tensor.index_fill_"], ("input", "dim", "index", "value")),
    "Tensor.fill_": ("input", "value"),
    "Tensor.__setitem__": ("input", "indices", "value"),
    "Tensor.new_full": ("input", "size", "fill_value"),
    "full_like": ("input", "fill_value"),
    "full": ("size", "fill_value"),
}


def changes(module: ModuleType) -> Iterator[Change]:
    yield from operators.retrying(_saturate_fill, _FILLS)
    yield from operators.retrying(_saturate_branch, {"where": ("condition", "input", "other")})


def _saturate_fill(call: Call) -> bool:
    tensor = call.get("input")
    if tensor is not None and not casting.is_plain(tensor):
        return False
    dtype = call.get("dtype") or (torch.get_default_dtype() if tensor is None else tensor.dtype)
    return _saturate(call, call.names[-1], dtype)


def _saturate_branch(call: Call) -> bool:
    return any(
        casting.is_float(call.get(tensor)) and _saturate(call, scalar, call.get(tensor).dtype)
        for tensor, scalar in (("input", "other"), ("other", "input"))
    )


def _saturate(call: Call, name: str, dtype: Any) -> bool:
    value = call.get(name)
    if casting.is_plain(value) and value.dim() == 0 and not value.requires_grad:
        value = None if tracing.values_are_hidden(value) else tracing.read(value)
    if dtype not in casting.HALVES or not isinstance(value, (int, float)) or not math.isfinite(value):
        return False
    limits = torch.finfo(dtype)
    if value > limits.max:
        call.refuse(PATCH.id, "the value is positive, so it may be a quantity and not a way to hide a score.")
    if value >= limits.min:
        return False
    # Not -inf, which makes NaN of a row that is all padding.
    notices.repairing(PATCH.id, "a fill value below the range, now the minimum", "float", dtype, True)
    call.set(name, limits.min)
    return True
