"""Measures how far the program's values are from their shadows."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

LIMIT_FOR_VALUES, LIMIT_FOR_GRADIENTS = 0.12, 0.5
NOISE = 1000.0
"""A shadow that is this many times smaller than the error is no more than float32's own rounding."""
_SAMPLE_SIZE, _CHUNK_SIZE = 1024, 2**20
_HIGHEST_MASK = -9000.0
"""The mildest mask in common use is -10,000."""
_LARGEST = 1e15
"""Squares of larger values would overflow."""
_PRIME = 2_654_435_761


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


def of_all(real: Tensor, shadow: Tensor) -> Drift:
    """In chunks, so that it needs little memory."""
    return pooled(map(_of_chunk, real.reshape(-1).split(_CHUNK_SIZE), shadow.reshape(-1).split(_CHUNK_SIZE)))


def _of_chunk(real: Tensor, shadow: Tensor) -> Drift:
    return _if_ordinary(real, shadow) or _of_the_ordinary(real, shadow)


def settle(real: Tensor, shadow: Tensor) -> Drift:
    """The drift of a sample. If that has masks, inf or NaN, the shadow takes the program's values at all of those.

    A mask is the program's choice, and an overflow is a finding of its own.
    """
    samples = sample_of(real), sample_of(shadow)
    if drift := _if_ordinary(*samples):
        return drift
    shadow.copy_(torch.where(_is_ordinary(real, shadow), shadow, real.to(shadow.dtype)))
    return _of_the_ordinary(*samples)


def sample_of(tensor: Tensor) -> Tensor:
    return tensor.take(_positions(tensor.numel(), tensor.device)) if tensor.numel() > _SAMPLE_SIZE else tensor


@functools.lru_cache(maxsize=256)
def _positions(size: int, device: torch.device) -> Tensor:
    """An even stride could hit the same column of every row."""
    return (torch.arange(_SAMPLE_SIZE) * _PRIME % size).to(device)


def _if_ordinary(real: Tensor, shadow: Tensor) -> Drift | None:
    drift = _between(real, shadow)
    is_finite = drift.error + drift.size < _LARGEST**2
    return drift if is_finite and (drift.size < _HIGHEST_MASK**2 or shadow.min().item() > _HIGHEST_MASK) else None


def _of_the_ordinary(real: Tensor, shadow: Tensor) -> Drift:
    kept = _is_ordinary(real, shadow)
    return _between(real[kept], shadow[kept])


def _is_ordinary(real: Tensor, shadow: Tensor) -> Tensor:
    """Low values are a mask only beside ones that are far higher. Otherwise they are such as sums of logarithms."""
    real = real.to(shadow.dtype)
    is_finite = (real.abs() < _LARGEST) & (shadow.abs() < _LARGEST)
    has_others = (is_finite & (real > _HIGHEST_MASK / 10)).any()
    return is_finite & ~((real <= _HIGHEST_MASK) & has_others)


def _between(real: Tensor, shadow: Tensor) -> Drift:
    norm = torch.linalg.vector_norm
    return Drift(norm(shadow - real).item() ** 2, norm(shadow).item() ** 2, shadow.numel())
