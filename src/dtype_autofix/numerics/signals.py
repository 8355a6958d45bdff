"""Declines a narrowing that would leave nothing of what a tensor says. Its error was the only sign of that."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from dtype_autofix.core.events import dtype_name
from dtype_autofix.core.tensors import tensors_in
from dtype_autofix.intercept.calls import Call, Decline
from dtype_autofix.numerics import casting, values
from dtype_autofix.source.stack import Position

_MANY_VALUES = 5
_ROUNDING_NOISE = 32 * torch.finfo(torch.float64).eps
"""Values that are closer than this, such as the sums of probabilities, are meant to be one."""
_MOST_PLACES = 4096
_passed: set[tuple[Any, ...]] = set()


def require_kept(call: Call, places: Iterable[Any], dtype: torch.dtype) -> None:
    """For the arguments that are about to be cast. Only a line's first call is checked, so no run ends on one batch."""
    for place in places:
        for tensor in tensors_in(call.get(place)):
            if casting.waits_for_the_device(tensor.dtype, dtype) and values.can_be_read(tensor):
                _check_once(tensor.detach(), place, dtype)


def _check_once(tensor: Tensor, place: Any, dtype: torch.dtype) -> None:
    key = (Position.of_this_call(), place, tensor.dtype, dtype, tensor.dim(), tensor.size(-1) if tensor.dim() else 0)
    if key in _passed or torch._C._is_tracing() or not tensor.numel():
        return
    # Checkpointing must not find an operator here that it misses when it runs the line again.
    with values.unobserved():
        _check(tensor, dtype)
    if len(_passed) >= _MOST_PLACES:
        _passed.clear()
    _passed.add(key)


def _check(tensor: Tensor, dtype: torch.dtype) -> None:
    if (bounds := values.read(torch.stack([tensor.min(), tensor.max()]))) is None:
        return
    (lowest, highest), extremes = bounds, torch.tensor(bounds, dtype=torch.float64, device="cpu")
    if (lowest or highest) and not extremes.to(dtype).any():
        raise Decline(f"every value would become 0 in {dtype_name(dtype)}. Scale the values up first.")
    is_merged = highest - lowest > _ROUNDING_NOISE * abs(highest) and len(extremes.float().unique()) == 1
    if is_merged and extremes.float().isfinite().all() and len(tensor.unique()) >= _MANY_VALUES:
        raise Decline(
            "its different values would all become one in float32, as Unix times do. Subtract an offset first."
        )
