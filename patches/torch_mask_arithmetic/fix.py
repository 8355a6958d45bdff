"""Reads `1 - mask` on a bool mask as `~mask`, and a mask of integer zeros and ones as bool."""

from __future__ import annotations

from types import ModuleType

import torch

from dtype_autofix.core.engine import Change
from dtype_autofix.core.events import Repair
from dtype_autofix.intercept.calls import Call, Plan
from dtype_autofix.intercept.rules import on_refusal
from dtype_autofix.numerics import casting, values

_BEYOND_ZERO_AND_ONE = "the mask holds values other than 0 and 1, as ~ makes of an integer mask."
_MASKED = ("masked_fill", "masked_scatter")


def changes(module: ModuleType) -> list[Change]:
    paths = [path for name in _MASKED for path in (name, f"Tensor.{name}", f"Tensor.{name}_")]
    table = dict.fromkeys([*paths, "masked_select", "Tensor.masked_select"], "input mask")
    return [
        *on_refusal(torch, {**table, "where": "condition"}, _make_bool),
        *on_refusal(torch, {"Tensor.__rsub__": "mask one"}, _invert, foresee=lambda call: True),
    ]


def _make_bool(call: Call) -> Plan | None:
    mask = call.get(call.names[-1])
    if not casting.is_plain(mask) or mask.dtype not in casting.INTEGERS:
        return None
    mended = values.require_zeros_and_ones(mask, _BEYOND_ZERO_AND_ONE).bool()
    return Plan(
        [Repair("a mask of zeros and ones", mask.dtype, torch.bool)], call=call.replace(**{call.names[-1]: mended})
    )


def _invert(call: Call) -> Plan | None:
    mask, one = call.get("mask"), call.get("one")
    if type(one) not in (int, float) or one != 1 or not casting.is_plain(mask) or mask.dtype is not torch.bool:
        return None
    if isinstance(one, float):  # 1.0 - mask goes on into arithmetic, as in (1.0 - mask) * -10000.
        dtype = torch.get_default_dtype()
        return Plan([Repair("1.0 - mask", torch.bool, dtype)], call=call.replace(mask=mask.to(dtype)))
    # Bool, because an integer result that is used as an index would pick rows 0 and 1.
    return Plan([Repair("1 - mask, read as ~mask", torch.bool, torch.bool)], call=Call(torch.logical_not, (mask,), {}))
