"""Takes a sample of a tensor's values, so that looking at a large tensor costs no more than looking at a small one."""

from __future__ import annotations

import functools

import torch
from torch import Tensor

SIZE = 256
_PRIME = 2_654_435_761


def sample_of(tensor: Tensor, size: int = SIZE) -> Tensor:
    """Copy up to `size` values into a flat tensor. Tensors of one shape give the values at the same positions."""
    return tensor.take(_positions_on(tensor.device, tensor.numel(), size))


def positions(count: int, size: int = SIZE) -> list[int]:
    """Where a sample of `count` values is taken. An even stride could hit the same column of every row."""
    return list(range(count)) if count <= size else [index * _PRIME % count for index in range(size)]


@functools.lru_cache(maxsize=1024)
def _positions_on(device: torch.device, count: int, size: int) -> Tensor:
    with torch.inference_mode(False):  # The cache outlives the mode that it was filled under.
        return torch.tensor(positions(count, size), dtype=torch.int64, device=device)
