"""Reads a mask of integer zeros and ones as bool."""

from __future__ import annotations

import functools
import numbers
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from dtype_autofix.authoring import Call, Change, Function, Plan, Repair, casting, on_refusal, spellings, stack, values

from . import direction

_SUBJECT = "a mask of zeros and ones, choosing the positions that hold 1"
_CHOOSE = "write mask == 0 or mask == 1, whichever marks the positions that you mean."
_BEYOND_ZERO_AND_ONE = "the mask holds values other than 0 and 1, as ~ makes of an integer mask."
_WRONG_WAY_ROUND = "the mask may be the wrong way round. A tokenizer's 1 marks the text, and this would hide the text."
_HIGHEST_THAT_HIDES = -1e3
_sound_lines: stack.PerLine[set[Function]] = stack.PerLine(set)
"""A line is decided once, since a later batch may have padding in every row."""


def changes(module: ModuleType) -> list[Change]:
    table = spellings(torch, "masked_fill", "input mask value")
    table |= spellings(torch, "masked_scatter masked_select", "input mask")
    table |= {"where": "condition input other", "Tensor.where": "input condition other"}
    return [on_refusal(torch, table, _make_bool)]


def _make_bool(call: Call) -> Plan | None:
    name = "mask" if "mask" in call.names else "condition"
    mask = call.get(name)
    if not casting.is_castable(mask) or mask.dtype not in casting.INTEGERS:
        return None
    if mask.dtype is torch.uint8 and "bool" not in str(call.error).lower():  # Some operators still take bytes.
        return None
    repairs = [Repair(_SUBJECT, mask.dtype, torch.bool)]
    cast: Function = _as_bool
    where_one, where_zero = call.get("value" if name == "mask" else "input"), call.get("other")
    # Old releases took bytes, so a byte mask means what it meant there.
    if mask.dtype is not torch.uint8 and (_hides(where_one) or _hides(where_zero)):
        is_sound = direction.is_sound_if_one_hides if _hides(where_one) else direction.is_sound_if_one_keeps
        cast = functools.partial(_as_bool_if_sound, is_sound, _sound_lines.here())
    if any(casting.is_plain(each) and not each.dim() for each in (where_one, where_zero)):
        return Plan(repairs, call=call.with_casts({name: cast}))  # A replay may be given another fill value.
    return Plan(repairs, replayed_casts={name: cast})


def _hides(fill: Any) -> bool:
    fill = values.read(fill) if casting.is_plain(fill) and not fill.dim() else fill
    return isinstance(fill, numbers.Real) and float(fill) <= _HIGHEST_THAT_HIDES


def _as_bool(mask: Tensor) -> Tensor:
    return values.require_zeros_and_ones(mask, _BEYOND_ZERO_AND_ONE, _CHOOSE).bool()


def _as_bool_if_sound(is_sound: Function, passed: set[Function], mask: Tensor) -> Tensor:
    mask = _as_bool(mask)
    if is_sound in passed:
        return mask
    mask = values.require(is_sound(mask), mask, _WRONG_WAY_ROUND, _CHOOSE)
    if values.read(mask.any() & ~mask.all()):  # A warm-up with one value shows nothing.
        passed.add(is_sound)
    return mask
