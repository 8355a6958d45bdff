"""Tells from its rows whether a mask that hides scores is the wrong way round.

A tokenizer's 1 means keep, and `masked_fill` hides where it finds 1. Every row of a mask has to leave some score.
"""

from __future__ import annotations

import torch
from torch import Tensor


def is_sound_if_one_hides(mask: Tensor) -> Tensor:
    """Some row hides nothing, as that of the longest text does. In a tokenizer's mask, every row has a 1."""
    # In a square mask of what to keep, padding has rows of zeros, and every other token is marked for itself.
    is_square = mask.dim() > 2 and mask.size(-1) == mask.size(-2) > 1
    hides_the_tokens = mask.any() & (mask.diagonal(0, -2, -1) == mask.any(-1)).all() if is_square else False
    return _has_a_row_of_zeros(mask) & (hides_the_tokens == 0)


def is_sound_if_one_keeps(mask: Tensor) -> Tensor:
    """Some row keeps everything, or none keeps nothing. In `ids == PAD`, the longest text has no 1."""
    return _has_a_row_of_zeros(~mask) | ~_has_a_row_of_zeros(mask)


def _has_a_row_of_zeros(mask: Tensor) -> Tensor:
    """Rows run along the last dimension in which the mask varies, since it may have been repeated for each feature."""
    found = ~mask.any()
    for dim in range(mask.dim()):
        has_a_one = mask.any(dim)
        found = torch.where((has_a_one != mask.all(dim)).any(), ~has_a_one.all(), found)
    return found
