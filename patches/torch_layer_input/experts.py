"""The grouped product of a mixture of experts, which autocast does not cover."""

from __future__ import annotations

import torch

from dtype_autofix.authoring import Call, Change, Plan, autocast, casting, has_release, on_refusal, operands


def changes() -> list[Change]:
    return [on_refusal(torch, {"_grouped_mm": "input mat2"} if has_release("torch", ">=2.8") else {}, _cast_tokens)]


def _cast_tokens(call: Call) -> Plan | None:
    first, second = call.get("input"), call.get("mat2")
    if not (casting.is_float(first) and casting.is_float(second) and operands.floats_of(call)):
        return None
    # The experts are a stack of matrices, and come second unless the dimensions say otherwise.
    experts = first if first.dim() > second.dim() else second
    lowered = autocast.dtype_on(experts.device.type)
    dtype = lowered if lowered and experts.dtype is not torch.float64 else experts.dtype
    odd = dict.fromkeys(each.dtype for each in operands.floats_of(call) if each.dtype is not dtype)
    repairs = [casting.repair_of("an operand of the experts' grouped product", each, dtype) for each in odd]
    return Plan(repairs, replayed_casts=operands.casts(call, dtype)) if repairs else None
