"""Gives an operator's mixed floats one dtype: the wider one, as + and * do, or that of the tensor it writes to."""

from __future__ import annotations

import torch

from dtype_autofix.context import autocast
from dtype_autofix.core.events import Repair, dtype_name
from dtype_autofix.core.tensors import tensors_in
from dtype_autofix.intercept.calls import Call, Decline, Plan
from dtype_autofix.numerics import casting, narrowing, operands, totals

_ADD_TO_A_TOTAL = ("addmm_", "addmv_", "addbmm_", "baddbmm_")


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
        raise Decline("float16 meets bfloat16, and neither is the wider.", _advice_on_autocast(call))
    if any(each.is_floating_point() and each.dtype is not used for each in tensors_in(call.kwargs.get("out"))):
        raise Decline("out= is narrower than an operand, and either may be the wrong one.")
    odd = dtypes[0] if used is dtypes[-1] else dtypes[-1]
    repair = casting.repair_of(subject, odd, used)
    if repair.lossy and call.function.__name__ in _ADD_TO_A_TOTAL:
        return _add_to_a_narrower_total(repair, call, used)
    return Plan([repair], replayed_casts=operands.casts(call, used))


def _advice_on_autocast(call: Call) -> str:
    """Under autocast to the other half, a cast to the weight's dtype is undone by the next product."""
    if (lowered := autocast.dtype_on(operands.floats_of(call)[0].device.type)) not in casting.HALVES:
        return ""
    other = torch.float16 if lowered is torch.bfloat16 else torch.bfloat16
    return (
        f"give autocast the dtype of the weights, as in torch.autocast(device, dtype={other}), or load them in "
        f"{dtype_name(lowered)}. Autocast has made some operands {dtype_name(lowered)}, and does not cover this call: "
        "it leaves in-place operators and out= alone."
    )


def _add_to_a_narrower_total(repair: Repair, call: Call, dtype: torch.dtype) -> Plan | None:
    """The total has the rows of the first factor and the columns of the second."""
    places = [
        place
        for place, value in operands.by_place(call).items()
        if place not in (0, "input") and casting.is_float(value)
    ]
    places = sorted(places, key=lambda place: (isinstance(place, str), place))  # As in mat1 and mat2.
    casts = dict.fromkeys(places, narrowing.to(dtype, call))
    is_a_matrix = len(places) == 2 and operands.first_of(call).dim() > 1
    return totals.plan(repair, call, casts, {-2: places[:1], -1: places[1:]} if is_a_matrix else {})
