"""Reads a mask of integer zeros and ones as bool."""

from __future__ import annotations

from types import ModuleType

import torch
from torch import Tensor

from dtype_autofix.authoring import Call, Change, Plan, Repair, casting, on_refusal, spellings, values

_BEYOND_ZERO_AND_ONE = "the mask holds values other than 0 and 1, as ~ makes of an integer mask."
# A tokenizer's 1 means keep, so someone who passes its mask as it is has to notice that it works the other way round.
_SUBJECT = "a mask of zeros and ones, choosing the positions that hold 1"


def changes(module: ModuleType) -> list[Change]:
    table = spellings(torch, "masked_fill masked_scatter masked_select", "input mask")
    table |= {"where": "condition", "Tensor.where": "input condition"}
    return [on_refusal(torch, table, _make_bool)]


def _make_bool(call: Call) -> Plan | None:
    mask = call.get(call.names[-1])
    if not casting.is_castable(mask) or mask.dtype not in casting.INTEGERS:
        return None
    if mask.dtype is torch.uint8 and "bool" not in str(call.error).lower():  # Some operators still take bytes.
        return None
    return Plan([Repair(_SUBJECT, mask.dtype, torch.bool)], replayed_casts={call.names[-1]: _as_bool})


def _as_bool(mask: Tensor) -> Tensor:
    return values.require_zeros_and_ones(mask, _BEYOND_ZERO_AND_ONE).bool()
