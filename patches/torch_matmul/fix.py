"""Promotes the operands of a matrix product to the wider float, as elementwise operators do."""

from __future__ import annotations

from dtype_autofix.intercept.calls import Call, Plan
from dtype_autofix.numerics import casting, layers, operands, promotion


def promote(call: Call) -> Plan | None:
    if layers.is_conv1d(call) or layers.adds_an_attention_mask(call):
        return None
    return promotion.plan("an operand of a matrix product", call)


def will_refuse(call: Call) -> bool:
    floats = operands.floats_of(call)
    if len(floats) < 2 or "out" in call.kwargs or any(each.dim() < 2 for each in floats[-2:]):
        return False
    return casting.is_sure_to_be_refused(*floats[-2:])
