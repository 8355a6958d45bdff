"""Replaces a hugely negative fill value with the minimum of the tensor's dtype."""

from __future__ import annotations

import math
from types import ModuleType
from typing import Any

import torch

from dtype_autofix.core.engine import Change
from dtype_autofix.core.events import Repair
from dtype_autofix.intercept.calls import Call, Decline, Plan
from dtype_autofix.intercept.rules import on_refusal
from dtype_autofix.numerics import casting, values

# The fill value comes last.
_FILLS = {
    **dict.fromkeys(["masked_fill", "Tensor.masked_fill", "Tensor.masked_fill_"], "input mask value"),
    **dict.fromkeys(["index_fill", "Tensor.index_fill", "Tensor.index_fill_"], "input dim index value"),
    "Tensor.fill_": "input value",
    "Tensor.__setitem__": "input indices value",
    "Tensor.new_full": "input size fill_value",
    "full_like": "input fill_value",
    "full": "size fill_value",
}


def changes(module: ModuleType) -> list[Change]:
    return [
        *on_refusal(torch, _FILLS, _saturate_fill),
        *on_refusal(torch, {"where": "condition input other"}, _saturate_branch),
    ]


def _saturate_fill(call: Call) -> Plan | None:
    tensor = call.get("input")
    if tensor is not None and not casting.is_plain(tensor):
        return None
    dtype = call.get("dtype") or (torch.get_default_dtype() if tensor is None else tensor.dtype)
    return _saturate(call, call.names[-1], dtype)


def _saturate_branch(call: Call) -> Plan | None:
    for tensor, scalar in ("input", "other"), ("other", "input"):
        if casting.is_float(call.get(tensor)) and (plan := _saturate(call, scalar, call.get(tensor).dtype)):
            return plan
    return None


def _saturate(call: Call, name: str, dtype: Any) -> Plan | None:
    value = call.get(name)
    if casting.is_plain(value) and value.dim() == 0 and not value.requires_grad:
        value = values.read(value)
    if dtype not in casting.HALVES or not isinstance(value, (int, float)) or not math.isfinite(value):
        return None
    limits = torch.finfo(dtype)
    if value > limits.max:
        raise Decline("the value is positive, so it may be a quantity and not a way to hide a score.")
    if value >= limits.min:
        return None
    # Not -inf, which makes NaN of a row that is all padding.
    repair = Repair("a fill value below the range, now the minimum", "float", dtype, True)
    return Plan([repair], call=call.replace(**{name: limits.min}))
