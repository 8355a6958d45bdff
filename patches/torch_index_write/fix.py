"""Casts the source of an indexed write to the destination's dtype, as a write to a slice does."""

from __future__ import annotations

import torch

from dtype_autofix.intercept.calls import Call, Decline, Plan
from dtype_autofix.numerics import casting


def cast_source(call: Call) -> Plan | None:
    destination, source = call.get("input"), call.get(call.names[-1])
    if not casting.is_plain(destination) or not casting.is_float(source) or source.dtype is destination.dtype:
        return None
    if destination.dtype in (*casting.INTEGERS, torch.bool):
        raise Decline("an integer tensor would drop the fractions that are written into it.")
    if destination.dtype not in casting.FLOATS:
        return None
    repair = casting.repair_of("the source of an indexed write", source.dtype, destination.dtype)
    return Plan([repair], mend={call.names[-1]: casting.to(destination.dtype)})
