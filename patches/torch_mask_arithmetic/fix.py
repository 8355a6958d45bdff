"""Reads `1 - mask` on a bool mask as `~mask`."""

from __future__ import annotations

from types import ModuleType

import torch

from dtype_autofix.authoring import Call, Change, Plan, Repair, casting, on_refusal


def changes(module: ModuleType) -> list[Change]:
    return [on_refusal(torch, {"Tensor.__rsub__": "mask one"}, _invert, will_refuse=lambda call: True)]


def _invert(call: Call) -> Plan | None:
    mask, one = call.get("mask"), call.get("one")
    if type(one) not in (int, float) or one != 1 or not casting.is_castable(mask) or mask.dtype is not torch.bool:
        return None
    if isinstance(one, float):  # 1.0 - mask goes on into arithmetic, as in (1.0 - mask) * -10000.
        dtype = torch.get_default_dtype()
        return Plan(
            [Repair("1.0 - mask", torch.bool, dtype, is_a_mismatch=False)], call=call.replace(mask=mask.to(dtype))
        )
    # Bool, because an integer result that is used as an index would pick rows 0 and 1.
    return Plan([Repair("1 - mask, read as ~mask", torch.bool, torch.bool)], call=Call(torch.logical_not, (mask,), {}))
