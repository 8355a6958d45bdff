"""Gives query, key and value the narrowest of their dtypes, which is the one that the model computes in."""

from __future__ import annotations

from types import ModuleType

import torch

from dtype_autofix.authoring import Call, Change, Decline, Plan, Repair, attention, casting, narrowing, on_refusal


def changes(module: ModuleType) -> list[Change]:
    return [
        on_refusal(
            torch, attention.TABLE, _mend_operands, will_refuse=attention.runs_torchs_kernel, is_an_operator=False
        )
    ]


def _mend_operands(call: Call) -> Plan | None:
    if not attention.is_plain_call(call):
        return None
    operands = {name: call.get(name) for name in attention.OPERANDS}
    seen = {attention.seen_by_kernel(operand) for operand in operands.values()}
    if len(seen) == 1:
        return None
    if seen.issuperset(casting.HALVES):
        raise Decline("float16 meets bfloat16, and neither can hold the other's values.")
    narrowest, *_, widest = (dtype for dtype in casting.FLOATS if dtype in seen)
    casts = {
        name: narrowing.to(narrowest, call) for name, operand in operands.items() if operand.dtype is not narrowest
    }
    return Plan([Repair("query, key and value", widest, narrowest, True)], replayed_casts=casts)
