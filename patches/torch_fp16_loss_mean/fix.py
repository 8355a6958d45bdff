"""Redoes a float16 loss in float32 where the sum of its terms, or their count, has overflowed."""

from __future__ import annotations

import math

import torch

from dtype_autofix.core.events import Repair
from dtype_autofix.intercept import callers
from dtype_autofix.intercept.calls import Call, Plan
from dtype_autofix.numerics import casting, operands, values

from . import FEWEST_TERMS

_REPAIR = Repair("a loss whose sum or count overflowed", torch.float16, torch.float32)


def redo_sum(call: Call) -> Plan | None:
    return redo(call) if callers.nearest_frame().f_globals.get("__name__") == "torch.nn.functional" else None


def redo(call: Call) -> Plan | None:
    loss = call.outcome
    if call.tracer in ("graph", "jit") or not casting.is_plain(loss) or loss.dtype is not torch.float16 or loss.dim():
        return None
    if not operands.floats_of(call) or (terms := _terms(call)) < FEWEST_TERMS:
        return None
    with torch.no_grad(), values.unobserved():
        value = values.read(loss)
        count_can_overflow = terms > torch.finfo(torch.float16).max or call.get("weight") is not None
        if value is None or (math.isfinite(value) and not (value == 0 and count_can_overflow)):
            return None
        right = _in_float32(call).run().item()
    # A loss that is NaN in float32 too has another cause. One that rounds to 0 in float16 was right.
    if not math.isfinite(right) or (value == 0 and abs(right) <= casting.LARGEST_THAT_IS_ZERO_IN_FLOAT16):
        return None
    return Plan([_REPAIR], call=_in_float32(call))


def _terms(call: Call) -> int:
    has_one_for_each_target = "ignore_index" in call.names and not call.get("label_smoothing")
    return call.get("target" if has_one_for_each_target else "input").numel()


def _in_float32(call: Call) -> Call:
    return call.replace({place: cast(call.get(place)) for place, cast in operands.casts(call, torch.float32).items()})
