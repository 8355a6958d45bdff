"""Recognizes the tensors of fully_shard and tensor parallelism, without the second that importing them takes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor


def is_sharded(value: Any) -> bool:
    """A DTensor, also a replicated one. An operator on it may be a collective, which every rank has to make."""
    return type(value).__name__ == "DTensor"


def is_awaited(value: Any) -> bool:
    """The result of a collective, in a wrapper that waits for it at first use."""
    return type(value).__name__ == "AsyncCollectiveTensor"


def local(tensor: Tensor) -> Tensor:
    """This rank's part, which can be read without a collective."""
    return tensor._local_tensor if is_sharded(tensor) else tensor


def differs_by_rank(tensor: Tensor) -> bool:
    return is_sharded(tensor) and not all(placement.is_replicate() for placement in tensor.placements)


def is_partial(tensor: Tensor) -> bool:
    """Each rank holds one term of it, so most operators begin by adding the terms up."""
    return is_sharded(tensor) and any(placement.is_partial() for placement in tensor.placements)


def outside(cast: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """By hand, a parallel layer's input is cast before it is wrapped, so its gradient is summed and then cast."""

    def cast_and_sum(tensor: Tensor) -> Tensor:
        was_just_wrapped = type(tensor.grad_fn).__name__ == "_FromTorchTensorBackward"
        return cast(tensor).redistribute(placements=tensor.placements) if was_just_wrapped else cast(tensor)

    return cast_and_sum
