"""Measures how far the program's values are from their shadows."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

LIMIT_FOR_VALUES, LIMIT_FOR_GRADIENTS = 0.12, 0.5
NOISE = 1000.0
"""A shadow that is this many times smaller than the error is no more than float32's own rounding."""
_CHUNK_SIZE = 2**20
_HIGHEST_MASK = -9000.0
"""The mildest mask in common use is -10,000."""
_LARGEST = 1e15
"""Squares of larger values would overflow."""
_norm = torch.linalg.vector_norm


class Drift(NamedTuple):
    """Sums of squares, so that those of several tensors can be added."""

    error: float = 0.0
    size: float = 0.0
    values: int = 0

    @property
    def share(self) -> float:
        """The RMS of the difference over the RMS of the shadow."""
        return math.sqrt(self.error / self.size) if self.size else math.inf if self.error else 0.0


def limit(is_a_gradient: bool) -> float:
    return LIMIT_FOR_GRADIENTS if is_a_gradient else LIMIT_FOR_VALUES


def pooled(drifts: Iterable[Drift]) -> Drift:
    return Drift(*map(sum, zip(*drifts)))


def sums_of(real: Tensor, shadow: Tensor) -> list[Tensor]:
    """Start measuring whole tensors on their device, in chunks so that it needs little memory."""
    return [torch.stack([_norm(wide - own), _norm(wide), wide.min()]) for own, wide in _chunks(real, shadow)]


def of_tensors(real: Tensor, shadow: Tensor, sums: list[list[float]]) -> Drift:
    """Finish that measure, given the values that `sums_of` has computed."""
    if all(_are_ordinary(*each) for each in sums):
        return Drift(sum(each[0] ** 2 for each in sums), sum(each[1] ** 2 for each in sums), real.numel())
    return pooled(_of_the_ordinary(*pair) for pair in _chunks(real, shadow))


def of_samples(real: list[float], shadow: list[float]) -> tuple[Drift, bool]:
    """Measure samples, and tell whether all their values are ordinary: no mask, inf or NaN."""
    error, size = math.dist(real, shadow), math.hypot(*shadow)
    if _are_ordinary(error, size, -size if size < -_HIGHEST_MASK else min(shadow)):
        return Drift(error**2, size**2, len(shadow)), True
    return _of_the_ordinary(*torch.tensor([real, shadow], dtype=torch.float64, device="cpu")), False


def adopt_masks_and_overflows(real: Tensor, shadow: Tensor) -> None:
    """Give the shadow the program's values there. A mask is its choice, and an overflow is a finding of its own."""
    shadow.copy_(torch.where(_is_ordinary(real, shadow), shadow, real.to(shadow.dtype)))


def _chunks(real: Tensor, shadow: Tensor) -> Iterable[tuple[Tensor, Tensor]]:
    return zip(real.reshape(-1).split(_CHUNK_SIZE), shadow.reshape(-1).split(_CHUNK_SIZE))


def _are_ordinary(error: float, size: float, lowest: float) -> bool:
    return error + size < _LARGEST and lowest > _HIGHEST_MASK


def _of_the_ordinary(real: Tensor, shadow: Tensor) -> Drift:
    kept = _is_ordinary(real, shadow)
    real, shadow = real[kept], shadow[kept]
    return Drift(_norm(shadow - real).item() ** 2, _norm(shadow).item() ** 2, len(shadow))


def _is_ordinary(real: Tensor, shadow: Tensor) -> Tensor:
    """Low values are a mask only beside ones that are far higher. Otherwise they are such as sums of logarithms."""
    real = real.to(shadow.dtype)
    is_finite = (real.abs() < _LARGEST) & (shadow.abs() < _LARGEST)
    has_others = (is_finite & (real > _HIGHEST_MASK / 10)).any()
    return is_finite & ~((real <= _HIGHEST_MASK) & has_others)
