"""Turns a mask into an additive one of the query's dtype, and says whether that can round."""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
from torch import Tensor

from dtype_autofix.authoring import Decline, Function, Repair, attention, casting, has_release, values

_SUBJECT = "the attention mask"
_DOUBTFUL = (
    "attn_mask dtype is integer, and its values are neither 0 and 1 (1 attends) nor additive (0 and below). The -1 and "
    "-2 of ~mask, and the 0 and -1 of mask - 1, would hide nothing: write mask == 0 or mask == 1."
)
_ONES_HIDE = (
    "the mask's ones all lie above the diagonal, so 1 means hide there, as in older code. Here 1 attends, and each "
    "token would see only its future. Pass mask == 0, or is_causal=True."
)
_bounds, _highest = values.LastVerdict(), values.LastVerdict()


def for_integers(mask: Tensor, dtype: torch.dtype) -> tuple[Function, Repair]:
    reading = _reading_of(mask, dtype)
    lossy, cast = reading not in ("ones", "additive"), _as_bool if reading == "ones" else attention.saturating_template
    used = torch.bool if _becomes_bool(reading, mask) else dtype
    return functools.partial(_from_integers, reading, dtype), Repair(_SUBJECT, mask.dtype, used, lossy, cast=cast)


def _as_bool(mask: Tensor, mended: Tensor) -> str:
    """Old releases make NaN of a row that is all False."""
    return "{}.bool()" if _infinity_is_safe(mask) or values.read(mask.any(-1).all()) else ""


def _becomes_bool(reading: str | None, mask: Tensor) -> bool:
    """The CPU's kernels write False as -inf."""
    return reading == "ones" and mask.is_cpu and _infinity_is_safe(mask)


def _reading_of(mask: Tensor, dtype: torch.dtype) -> str | None:
    """None in a graph, which holds both readings and chooses as it runs."""
    if values.readable(mask).numel() == 0:
        raise Decline(_DOUBTFUL)
    if (bounds := _bounds.of(mask, _measure)) is None:
        return None
    *bounds, sees_only_the_future = bounds
    if _ones_attend(*bounds):
        if sees_only_the_future:
            raise Decline(_ONES_HIDE)
        return "ones"
    if not _is_additive(*bounds):
        raise Decline(_DOUBTFUL)
    return "rounded" if bounds[0] < -2 / torch.finfo(dtype).eps else "additive"


def _measure(mask: Tensor) -> Tensor:
    return torch.stack([*torch.aminmax(mask), _is_only_above_the_diagonal(mask).to(mask.dtype)])


def _is_only_above_the_diagonal(mask: Tensor) -> Tensor:
    is_square = mask.dim() > 1 and mask.size(-1) == mask.size(-2)
    return mask.tril().any() == 0 if is_square else mask.new_zeros((), dtype=torch.bool)


def _ones_attend(lowest: Any, highest: Any) -> Any:
    return (lowest >= 0) & (highest == 1)


def _is_additive(lowest: Any, highest: Any) -> Any:
    """~mask is -1 and -2. Its multiples, and sums of two such masks, keep that ratio."""
    return (highest <= 0) & (lowest != 2 * highest) & ((lowest < -2) | ((lowest == -2) & (highest == 0)))


def _from_integers(reading: str | None, dtype: torch.dtype, mask: Tensor) -> Tensor:
    if _reading_of(mask, dtype) != reading:  # A replay may be given another kind of mask.
        raise Decline(_DOUBTFUL)
    if _becomes_bool(reading, mask):
        return mask.bool()
    if reading is not None:
        return _hiding_zeros(mask, dtype) if reading == "ones" else _saturated(mask, dtype)
    bounds = mask.min().long(), mask.max().long()
    mask = values.require(_ones_attend(*bounds) | _is_additive(*bounds), mask, _DOUBTFUL)
    mask = values.require(~(_ones_attend(*bounds) & _is_only_above_the_diagonal(mask)), mask, _ONES_HIDE)
    return torch.where(_ones_attend(*bounds), _hiding_zeros(mask, dtype), _saturated(mask, dtype))


def for_floats(mask: Tensor, dtype: torch.dtype, is_refused: bool) -> tuple[Function, Repair]:
    repair = casting.repair_of(_SUBJECT, mask.dtype, dtype)._replace(cast=attention.saturating_template)
    return functools.partial(_from_floats, dtype, is_refused), repair


def _from_floats(dtype: torch.dtype, is_refused: bool, mask: Tensor) -> Tensor:
    if is_refused:  # Otherwise there is no error to stand, and the kernel would misread the mask.
        mask = attention.require_additive(mask)
    if casting.waits_for_the_device(mask.dtype, dtype) and mask.numel():
        highest = _highest.of(values.readable(mask), lambda mask: mask.detach().max())
        if highest is None or highest > torch.finfo(dtype).max:
            mask = values.require((mask.to(dtype).isposinf() == mask.isposinf()).all(), mask, casting.TOO_LARGE)
    mended = _saturated(mask, dtype)
    return mended.masked_fill(mask.isneginf(), -math.inf) if _infinity_is_safe(mask) else mended


def _saturated(mask: Tensor, dtype: torch.dtype) -> Tensor:
    """The minimum of a wider dtype would become -inf."""
    is_bfloat16_from_float32 = (mask.dtype, dtype) == (torch.float32, torch.bfloat16)
    return (casting.to(dtype)(mask) if is_bfloat16_from_float32 else mask.to(dtype)).clamp(min=torch.finfo(dtype).min)


def _hiding_zeros(mask: Tensor, dtype: torch.dtype) -> Tensor:
    hidden = -math.inf if _infinity_is_safe(mask) else torch.finfo(dtype).min
    return torch.zeros_like(mask, dtype=dtype).masked_fill(mask == 0, hidden)


def _infinity_is_safe(mask: Tensor) -> bool:
    """Old releases make NaN of a row that is all -inf."""
    return has_release("torch", ">=2.5") and mask.device.type in ("cpu", "cuda")
