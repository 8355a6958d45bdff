"""Gives an in-place clamp of integers its float bounds as integers, where they are whole numbers."""

from __future__ import annotations

import functools
import math
import numbers
from types import ModuleType
from typing import Any

import torch

from dtype_autofix.authoring import Call, Change, Decline, Plan, Repair, casting, on_refusal, spellings, values

_IMAGE = ("this is a uint8 image, and 0..1 would leave two of its 256 shades.", "divide it by 255 first.")
_NOT_WHOLE = "a bound is not a whole number that the tensor's dtype can hold. Round it the way that you mean."


def changes(module: ModuleType) -> list[Change]:
    table = spellings(torch, "clamp_ clip_", "input min max")
    table |= spellings(torch, "clamp_min_", "input min") | spellings(torch, "clamp_max_", "input max")
    return [on_refusal(torch, table, _make_bounds_whole)]


def _make_bounds_whole(call: Call) -> Plan | None:
    tensor = call.get("input")
    if not casting.is_castable(tensor) or tensor.dtype not in casting.INTEGERS:
        return None
    names = [name for name in call.names[1:] if _is_a_float(call.get(name))]
    casts = {name: functools.partial(_as_integer, tensor.dtype, name) for name in names}
    if not casts:
        return None
    repairs = [Repair("a bound that is a whole number", "float", tensor.dtype, cast=_by_hand, is_a_mismatch=False)]
    if not casting.may_be_an_image(tensor):
        return Plan(repairs, replayed_casts=casts)
    mended = call.with_casts(casts)
    if (top := mended.get("max")) is not None:
        values.require(((values.readable(tensor) <= 1) | (top != 1)).all(), tensor, *_IMAGE)
    return Plan(repairs, call=mended)


def _by_hand(bound: Any, whole: Any) -> str:
    if isinstance(bound, torch.Tensor):
        return "{}.long()" if whole.dtype is torch.int64 else "{}.to({dtype})"
    return "int({})" if bound == whole else ""


def _is_a_float(bound: Any) -> bool:
    return casting.is_float(bound) or (isinstance(bound, numbers.Real) and not isinstance(bound, numbers.Integral))


def _as_integer(dtype: torch.dtype, side: str, bound: Any) -> Any:
    limits = torch.iinfo(dtype)
    if isinstance(bound, torch.Tensor):
        whole = values.readable(bound).detach().to(dtype)
        return values.require(((whole.double() == bound) & (bound.abs() < 2.0**63)).all(), whole, _NOT_WHOLE)
    # A bound that no value of the dtype can pass, such as inf, clamps nothing.
    bound = max(float(bound), limits.min) if side == "min" else min(float(bound), limits.max)
    if not (limits.min <= bound <= limits.max and bound == math.floor(bound)):
        raise Decline(_NOT_WHOLE)
    return int(bound)
