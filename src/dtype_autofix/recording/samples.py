"""Takes a sample of a tensor's values, so that looking at a large tensor costs no more than looking at a small one."""

from __future__ import annotations

import functools
import itertools
import math

import torch
from torch import Tensor

SIZE = 256
_FEWEST_ROWS = 8


def sample_of(tensor: Tensor, size: int = SIZE) -> Tensor:
    """Up to `size` values, as a flat tensor that may be a view. Tensors of one shape give the same positions."""
    chosen = positions(tensor.numel(), size)
    if tensor.is_contiguous():
        return tensor.as_strided((len(chosen),), (chosen.step,))
    offsets, extent = _offsets_in_storage(tensor.shape, tensor.stride(), chosen)  # MPS has no `take`.
    return tensor.as_strided((extent,), (1,)).index_select(0, offsets.to(tensor.device, non_blocking=True))


@functools.lru_cache(maxsize=512)
def _offsets_in_storage(shape: tuple[int, ...], strides: tuple[int, ...], chosen: range) -> tuple[Tensor, int]:
    """Where some positions of a tensor lie in its storage, and how many elements of that it spans."""
    with torch.inference_mode(False):  # The result is kept, and may be used outside that mode.
        rest = torch.arange(0, chosen.stop, chosen.step, device="cpu")
        offsets = torch.zeros_like(rest)
        for size, stride in zip(reversed(shape), reversed(strides)):
            offsets, rest = offsets + rest % size * stride, rest // size
    return offsets, 1 + sum((size - 1) * stride for size, stride in zip(shape, strides))


@functools.lru_cache(maxsize=4096)
def positions(count: int, size: int = SIZE) -> range:
    """Where `count` values are sampled. A step with a factor in common with `count` could miss whole columns."""
    steps = itertools.count(max(math.ceil(count / size), 1))
    return range(0, count, next(step for step in steps if math.gcd(step, count or 1) == 1))


def columns_in(shape: torch.Size, sample_size: int) -> int:
    """The width of a table whose columns each have enough values in a sample to be compared, and otherwise 1."""
    return shape[-1] if len(shape) > 1 and sample_size >= _FEWEST_ROWS * shape[-1] > 0 else 1
