"""Reads `1 - mask` on a bool mask as `~mask`, and a mask of integer zeros and ones as bool."""

from __future__ import annotations

from collections.abc import Iterator
from types import ModuleType
from typing import Any

import torch

from dtype_autofix import notices
from dtype_autofix.tensors import casting, operators, tracing
from dtype_autofix.tensors.calls import Call
from dtype_autofix.wrapping import Change, Function, Wrap, passing_for

from . import PATCH

_BEYOND_ZERO_AND_ONE = "the mask holds values other than 0 and 1, as ~ makes of an integer mask."
_MASKED = ("masked_fill", "masked_scatter")


def changes(module: ModuleType) -> Iterator[Change]:
    paths = [path for name in _MASKED for path in (name, f"Tensor.{name}", f"Tensor.{name}_")]
    signatures = dict.fromkeys([*paths, "masked_select", "Tensor.masked_select"], ("input", "mask"))
    yield from operators.retrying(_make_bool, {**signatures, "where": ("condition",)})
    yield Wrap(torch.Tensor, "__rsub__", _wrap_subtraction)


def _make_bool(call: Call) -> bool:
    mask = call.get(call.names[-1])
    if not casting.is_plain(mask) or mask.dtype not in casting.INTEGERS:
        return False
    mask = casting.if_zeros_and_ones(mask, _BEYOND_ZERO_AND_ONE)
    if mask is None:
        call.refuse(PATCH.id, _BEYOND_ZERO_AND_ONE)
        return False
    notices.repairing(PATCH.id, "a mask of zeros and ones", mask.dtype, torch.bool)
    call.set(call.names[-1], mask.bool())
    return True


def _wrap_subtraction(original: Function) -> Function:
    examine = tracing.no_frame_of_its_own(_inverted, host=original)

    def __rsub__(self: Any, other: Any) -> Any:
        inverted = examine(self, other) if type(other) in (int, float) and other == 1 else None
        return original(self, other) if inverted is None else inverted

    return passing_for(original, __rsub__)


def _inverted(mask: Any, one: float) -> Any:
    if not casting.is_plain(mask) or mask.dtype is not torch.bool:
        return None
    if isinstance(one, float):  # 1.0 - mask goes on into arithmetic, as in (1.0 - mask) * -10000.
        notices.repairing(PATCH.id, "1.0 - mask", torch.bool, torch.get_default_dtype())
        return (~mask).to(torch.get_default_dtype())
    # Bool, because an integer result that is used as an index would pick rows 0 and 1.
    notices.repairing(PATCH.id, "1 - mask, read as ~mask", torch.bool, torch.bool)
    return ~mask
