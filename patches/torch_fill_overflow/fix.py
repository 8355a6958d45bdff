"""Replaces a hugely negative fill value with the minimum of the tensor's dtype."""

from __future__ import annotations

import functools
import math
import numbers
from typing import Any

import torch

from dtype_autofix.core.events import Repair
from dtype_autofix.intercept.calls import Call, Decline, Plan
from dtype_autofix.numerics import casting, values


def saturate_fill(call: Call) -> Plan | None:
    tensor = call.get("input")
    if tensor is not None and not casting.is_plain(tensor):
        return None
    dtype = call.get("dtype") or (torch.get_default_dtype() if tensor is None else tensor.dtype)
    return _saturate(call, call.names[-1], dtype)


def saturate_branch(call: Call) -> Plan | None:
    for tensor, scalar in ("input", "other"), ("other", "input"):
        if casting.is_float(call.get(tensor)) and (plan := _saturate(call, scalar, call.get(tensor).dtype)):
            return plan
    return None


def _saturate(call: Call, name: str, dtype: Any) -> Plan | None:
    value: Any = call.get(name)
    if casting.is_plain(value) and value.dim() == 0 and not value.requires_grad:
        value = values.read(value)
    if dtype not in casting.HALVES or not isinstance(value, numbers.Real) or not math.isfinite(value):
        return None
    limits, value = torch.finfo(dtype), float(value)
    if value > limits.max:
        raise Decline("the value is positive, so it may be a quantity and not a way to hide a score.")
    if value >= limits.min:
        return None
    # Not -inf, which makes NaN of a row that is all padding.
    by_hand = f"write torch.finfo({dtype}).min as the fill value."
    repair = Repair("a fill value below the range, now the minimum", "float", dtype, True, by_hand=by_hand)
    if not isinstance(call.get(name), numbers.Real):
        return Plan([repair], call=call.replace({name: limits.min}))
    return Plan([repair], mend={name: functools.partial(_minimum_for, limits.min)})


def _minimum_for(minimum: float, value: float) -> float:
    if not -math.inf < value < minimum:  # The plan was made for an earlier value.
        raise Decline("the value fits.")
    return minimum
