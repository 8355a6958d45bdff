"""Measures how far the program's values are from their shadows."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from dtype_autofix.core.settings import DEFAULT_MAX_DRIFT
from dtype_autofix.diagnosis.plain_tensors import HIGHEST_MASK, LOWEST_SCORE

_GRADIENTS_OVER_VALUES = 0.5 / DEFAULT_MAX_DRIFT
NOISE = 1000.0
"""A shadow that is this many times smaller than the error is no more than float32's own rounding."""
_CHUNK_SIZE = 2**20
_LARGEST = 1e15
"""Squares of larger values would overflow."""
_norm = torch.linalg.vector_norm


class Drift(NamedTuple):
    """Sums of squares and counts, so that those of several tensors can be added."""

    error: float = 0.0
    size: float = 0.0
    values: int = 0
    """Those in the two sums."""
    non_finite: int = 0
    """Those that are NaN or inf where the shadow is finite."""
    left_out: int = 0
    """Masks, and values whose shadows are not finite."""

    @property
    def share(self) -> float:
        """The RMS of the difference over the RMS of the shadow."""
        return math.sqrt(self.error / self.size) if self.size else math.inf if self.error else 0.0

    @property
    def non_finite_share(self) -> float:
        return self.non_finite / max(self.values + self.non_finite + self.left_out, 1)


def limit(is_a_gradient: bool, max_drift: float = DEFAULT_MAX_DRIFT) -> float:
    return max_drift * _GRADIENTS_OVER_VALUES if is_a_gradient else max_drift


def pooled(drifts: Iterable[Drift]) -> Drift:
    return Drift(*map(sum, zip(*drifts)))


def sums_of(real: Tensor, shadow: Tensor) -> list[Tensor]:
    """Start measuring whole tensors on their device, in chunks so that it needs little memory."""
    return [torch.stack([_norm(wide - own), _norm(wide), wide.min()]) for own, wide in _chunks(real, shadow)]


def of_tensors(real: Tensor, shadow: Tensor, sums: list[list[float]], has_overflowed: bool) -> Drift:
    """Finish that measure, given the values that `sums_of` has computed. After an overflow, -inf is no mask."""
    if all(_are_ordinary(*each) for each in sums):
        return Drift(sum(each[0] ** 2 for each in sums), sum(each[1] ** 2 for each in sums), real.numel())
    may_have_masks = _has_the_gap_of_a_mask(real)
    return pooled(_of_any_values(*pair, may_have_masks, has_overflowed) for pair in _chunks(real, shadow))


def of_samples(real: list[float], shadow: list[float]) -> tuple[Drift, bool]:
    """Measure samples, and tell whether all their values are ordinary: no mask, inf or NaN."""
    error, size = math.dist(real, shadow), math.hypot(*shadow)
    if _are_ordinary(error, size, -size if size < -HIGHEST_MASK else min(shadow)):
        return Drift(error**2, size**2, len(shadow)), True
    own, wide = torch.tensor([real, shadow], dtype=torch.float64, device="cpu")
    return _of_any_values(own, wide, _has_the_gap_of_a_mask(own), has_overflowed=False), False


def adopt_masks(real: Tensor, shadow: Tensor) -> None:
    """Give the shadow the program's values where a mask has been added.

    A row that is all masked loses its scores to rounding. So it does in a real float32 run, whose mask is far lower.
    """
    if _has_the_gap_of_a_mask(real):
        shadow.copy_(torch.where(_is_low_in_both(own := real.to(shadow.dtype), shadow), own, shadow))


def adopt_where_only_the_shadow_failed(real: Tensor, shadow: Tensor) -> None:
    """Such as the root of a difference that is 0 in the program, and just below 0 in the shadow."""
    shadow.copy_(torch.where(real.isfinite() & ~shadow.isfinite(), real.to(shadow.dtype), shadow))


def _chunks(real: Tensor, shadow: Tensor) -> Iterable[tuple[Tensor, Tensor]]:
    if real.numel() <= _CHUNK_SIZE:
        return [(real.reshape(-1), shadow.reshape(-1))]
    return zip(real.reshape(-1).split(_CHUNK_SIZE), shadow.reshape(-1).split(_CHUNK_SIZE))


def _are_ordinary(error: float, size: float, lowest: float) -> bool:
    return error + size < _LARGEST and lowest > HIGHEST_MASK


def _has_the_gap_of_a_mask(real: Tensor) -> bool:
    """Low values may be a mask only if the others are all far higher. Otherwise they are such as sums of logarithms."""
    is_high = real > LOWEST_SCORE
    return bool(is_high.any() & ~((real > HIGHEST_MASK) & ~is_high).any())


def _is_low_in_both(real: Tensor, shadow: Tensor) -> Tensor:
    """A mask differs from its shadow by no more than rounding."""
    return (real <= HIGHEST_MASK) & ((real - shadow).abs() <= -0.02 * shadow)


def _of_any_values(real: Tensor, shadow: Tensor, may_have_masks: bool, has_overflowed: bool) -> Drift:
    real, counts = real.to(shadow.dtype), shadow.isfinite()
    if may_have_masks:
        counts &= ~_is_low_in_both(real, shadow)
        if not has_overflowed:
            counts &= ~(real.isneginf() & (shadow <= HIGHEST_MASK))
    kept = counts & real.isfinite()
    real, shadow, counted = real[kept], shadow[kept], int(counts.sum())
    scale = max(real.abs().max().item(), shadow.abs().max().item(), 1.0) if len(real) else 1.0
    error, size = (min(_norm(each).item() * scale, 1e150) for each in (shadow / scale - real / scale, shadow / scale))
    return Drift(error**2, size**2, len(real), counted - len(real), len(counts) - counted)
