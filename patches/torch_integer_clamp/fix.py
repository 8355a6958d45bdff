"""Gives an in-place clamp of integers its float bounds as integers, where they are whole numbers."""

from __future__ import annotations

import functools
import math
import numbers
from typing import Any

import torch

from dtype_autofix.core.events import Repair
from dtype_autofix.intercept.calls import Call, Decline, Plan
from dtype_autofix.numerics import casting, values

_NOT_WHOLE = "a bound is not a whole number that the tensor's dtype can hold. Round it the way that you mean."


def make_bounds_whole(call: Call) -> Plan | None:
    tensor = call.get("input")
    if not casting.is_plain(tensor) or tensor.dtype not in casting.INTEGERS:
        return None
    names = [name for name in call.names[1:] if _is_a_float(call.get(name))]
    mend = {name: functools.partial(_as_integer, tensor.dtype, name) for name in names}
    return Plan([Repair("a bound that is a whole number", "float", tensor.dtype)], mend=mend) if mend else None


def _is_a_float(bound: Any) -> bool:
    return casting.is_float(bound) or (isinstance(bound, numbers.Real) and not isinstance(bound, numbers.Integral))


def _as_integer(dtype: torch.dtype, side: str, bound: Any) -> Any:
    limits = torch.iinfo(dtype)
    if isinstance(bound, torch.Tensor):
        whole = bound.detach().to(dtype)
        return values.require(((whole.double() == bound) & (bound.abs() < 2.0**63)).all(), whole, _NOT_WHOLE)
    # A bound that no value of the dtype can pass, such as inf, clamps nothing.
    bound = max(float(bound), limits.min) if side == "min" else min(float(bound), limits.max)
    if not (limits.min <= bound <= limits.max and bound == math.floor(bound)):
        raise Decline(_NOT_WHOLE)
    return int(bound)
