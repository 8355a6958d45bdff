"""Turns a mask into an additive one of the query's dtype, and says whether that can round."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from dtype_autofix.intercept import tracing
from dtype_autofix.intercept.calls import Decline
from dtype_autofix.numerics import casting, values

_DOUBTFUL = (
    "attn_mask dtype is integer, and its values are neither 0 and 1 (1 attends) nor additive (0 and below). The -1 and "
    "-2 of ~mask, and the 0 and -1 of mask - 1, would hide nothing: write mask == 0 or mask == 1."
)
_bounds, _highest = values.LastVerdict(), values.LastVerdict()


def from_integers(mask: Tensor, dtype: torch.dtype) -> tuple[Tensor, bool]:
    if mask.numel() == 0:
        raise Decline(_DOUBTFUL)
    bounds = _bounds.of(mask, lambda mask: torch.stack([mask.min(), mask.max()]))
    lowest, highest = bounds or (mask.min().long(), mask.max().long())
    ones_attend = (lowest >= 0) & (highest == 1)
    is_additive = (highest <= 0) & ((lowest < -2) | ((lowest == -2) & (highest == 0)))
    if bounds is None:  # A graph holds both readings, and chooses as it runs.
        mask = values.require(ones_attend | is_additive, mask, _DOUBTFUL)
        return torch.where(ones_attend, _hiding_zeros(mask, dtype), _saturated(mask, dtype)), True
    if ones_attend:
        return _hiding_zeros(mask, dtype), False
    if not is_additive:
        raise Decline(_DOUBTFUL)
    return _saturated(mask, dtype), lowest < -2 / torch.finfo(dtype).eps


def from_floats(mask: Tensor, dtype: torch.dtype) -> tuple[Tensor, bool]:
    if casting.can_overflow(mask.dtype, dtype) and mask.numel():
        highest = None if tracing.values_are_hidden(mask) else _highest.of(mask, lambda mask: mask.detach().max())
        if highest is None or highest > torch.finfo(dtype).max:
            mask = values.require((mask.to(dtype).isposinf() == mask.isposinf()).all(), mask, casting.TOO_LARGE)
    mended = _saturated(mask, dtype)
    if _infinity_is_safe(mask):
        mended = mended.masked_fill(mask.isneginf(), -math.inf)
    return mended, casting.loses_precision(mask.dtype, dtype)


def _saturated(mask: Tensor, dtype: torch.dtype) -> Tensor:
    """The minimum of a wider dtype would become -inf."""
    return mask.to(dtype).clamp(min=torch.finfo(dtype).min)


def _hiding_zeros(mask: Tensor, dtype: torch.dtype) -> Tensor:
    hidden = -math.inf if _infinity_is_safe(mask) else torch.finfo(dtype).min
    return torch.zeros_like(mask, dtype=dtype).masked_fill(mask == 0, hidden)


def _infinity_is_safe(mask: Tensor) -> bool:
    """Old releases make NaN of a row that is all -inf."""
    return tracing.RELEASE >= (2, 5) and mask.device.type in ("cpu", "cuda")
