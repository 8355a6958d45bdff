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
    "-2 of ~mask, and the 0 and -1 of mask - 1, would hide nothing.",
    "pass a bool mask in which True attends, such as mask == 0 or mask == 1.",
)
_ONES_HIDE = (
    "1 seems to mean hide in this mask: a text has no 1 at all, as in `ids == PAD`, or only above the diagonal. Here 1 "
    "attends, so tokens would see only padding, or only their future.",
    "pass mask == 0 if 1 hides, and mask == 1 if it attends.",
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
        raise Decline(*_DOUBTFUL)
    if (bounds := _bounds.of(mask, _measure)) is None:
        return None
    *bounds, ones_seem_to_hide = bounds
    if _ones_attend(*bounds):
        if ones_seem_to_hide:
            raise Decline(*_ONES_HIDE)
        return "ones"
    if not _is_additive(*bounds):
        raise Decline(*_DOUBTFUL)
    return "rounded" if bounds[0] < -2 / torch.finfo(dtype).eps else "additive"


def _measure(mask: Tensor) -> Tensor:
    return torch.stack([*torch.aminmax(mask), _ones_seem_to_hide(mask).to(mask.dtype)])


def _ones_seem_to_hide(mask: Tensor) -> Tensor:
    """Some text would see nothing up to its own position, and none would be seen whole, as the longest one is."""
    texts = mask if mask.dim() > 1 else mask.reshape(1, -1)
    is_square = texts.size(-1) == texts.size(-2)
    visible, tokens = (texts.tril(), texts.diagonal(0, -2, -1)[..., None]) if is_square else (texts, texts)
    return (visible.amax((-2, -1)) == 0).any() & (tokens.amin((-2, -1)) == 0).all()


def _ones_attend(lowest: Any, highest: Any) -> Any:
    return (lowest >= 0) & (highest == 1)


def _is_additive(lowest: Any, highest: Any) -> Any:
    """~mask is -1 and -2. Its multiples, and sums of two such masks, keep that ratio."""
    return (highest <= 0) & (lowest != 2 * highest) & ((lowest < -2) | ((lowest == -2) & (highest == 0)))


def _from_integers(reading: str | None, dtype: torch.dtype, mask: Tensor) -> Tensor:
    if _reading_of(mask, dtype) != reading:  # A replay may be given another kind of mask.
        raise Decline(*_DOUBTFUL)
    if _becomes_bool(reading, mask):
        return mask.bool()
    if reading is not None:
        return _hiding_zeros(mask, dtype) if reading == "ones" else _saturated(mask, dtype)
    bounds = mask.min().long(), mask.max().long()
    mask = values.require(_ones_attend(*bounds) | _is_additive(*bounds), mask, *_DOUBTFUL)
    mask = values.require(~(_ones_attend(*bounds) & _ones_seem_to_hide(mask)), mask, *_ONES_HIDE)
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
            mask = values.require((mask.to(dtype).isposinf() == mask.isposinf()).all(), mask, *casting.TOO_LARGE)
    mended = _saturated(mask, dtype)
    return mended.masked_fill(mask.isneginf(), -math.inf) if _infinity_is_safe(mask) else mended


def _saturated(mask: Tensor, dtype: torch.dtype) -> Tensor:
    """The minimum of a wider dtype would become -inf."""
    is_bfloat16_from_float32 = (mask.dtype, dtype) == (torch.float32, torch.bfloat16)
    return (casting.to(dtype)(mask) if is_bfloat16_from_float32 else mask.to(dtype)).clamp(min=torch.finfo(dtype).min)


def _hiding_zeros(mask: Tensor, dtype: torch.dtype) -> Tensor:
    """The logarithm is 0 or -inf. This runs in every layer, and takes fewer kernels than torch does for a bool mask."""
    if _infinity_is_safe(mask):
        return mask.to(dtype).log_()
    return torch.zeros_like(mask, dtype=dtype).masked_fill(mask == 0, torch.finfo(dtype).min)


def _infinity_is_safe(mask: Tensor) -> bool:
    """Old releases make NaN of a row that is all -inf."""
    return has_release("torch", ">=2.5") and mask.device.type in ("cpu", "cuda")
