"""Gives an operator's mixed floats one dtype: the wider one, as + and * do, or that of the tensor it writes to."""

from __future__ import annotations

from dtype_autofix.core.tensors import tensors_in
from dtype_autofix.intercept.calls import Call, Decline, Plan
from dtype_autofix.numerics import casting, operands, risks, signals

_ADD_TO_A_TOTAL = ("addmm_", "addmv_", "addbmm_", "baddbmm_")
NO_WIDER_HALF = "float16 meets bfloat16, and neither is the wider."


def plan(subject: str, call: Call) -> Plan | None:
    found = {tensor.dtype for tensor in operands.floats_of(call)}
    if len(found) < 2:
        return None
    dtypes = [dtype for dtype in casting.FLOATS if dtype in found]
    destination = operands.first_of(call) if operands.is_in_place(call) else None
    if destination is not None and not casting.is_float(destination):
        return None
    used = dtypes[-1] if destination is None else destination.dtype
    if used in casting.HALVES and found.issuperset(casting.HALVES):
        raise Decline(NO_WIDER_HALF)
    if any(each.is_floating_point() and each.dtype is not used for each in tensors_in(call.kwargs.get("out"))):
        raise Decline("out= is narrower than an operand, and either may be the wrong one.")
    odd = dtypes[0] if used is dtypes[-1] else dtypes[-1]
    casts = operands.casts(call, used)
    signals.require_kept(call, casts, used)
    is_a_total = destination is not None and call.function.__name__ in _ADD_TO_A_TOTAL
    repair = casting.repair_of(subject, odd, used).at_the_risk(risks.of_a_total(used) if is_a_total else "")
    return Plan([repair], replayed_casts=casts)
