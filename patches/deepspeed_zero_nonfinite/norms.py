"""Learns from the gradient norm, which DeepSpeed all-reduces anyway, whether any rank's gradients are not finite.

DeepSpeed reports every bad norm alike, but an infinite one may come from huge finite gradients, which train today.
So a rank whose gradients are infinite sends NaN, and a sum of NaN then means the same on every rank.
"""

from __future__ import annotations

import contextlib
import math
import threading
from collections.abc import Iterable, Iterator
from types import ModuleType
from typing import Any

import torch

from dtype_autofix.wrapping import Change, Function, ModuleView, Wrap


class NonFiniteError(Exception):
    """Leaves `step` before it has changed anything, at the same point on every rank."""


class _Step(threading.local):
    is_watched = False
    overflowed = False
    local_values: Iterable[torch.Tensor] | None = None
    total: torch.Tensor | None = None


_step = _Step()


@contextlib.contextmanager
def watching() -> Iterator[None]:
    _step.is_watched, _step.overflowed = True, False
    try:
        yield
    finally:
        _step.is_watched = False


def changes(module: ModuleType, optimizer: type) -> Iterator[Change]:
    yield Wrap(module, "dist", _Communication)
    yield Wrap(optimizer, "get_grad_norm_direct", _wrap_group_norm)
    yield Wrap(optimizer, "complete_grad_norm_calculation_for_cpu_offload", _wrap_group_norm)
    if hasattr(optimizer, "scaled_global_norm"):
        yield Wrap(optimizer, "scaled_global_norm", _wrap_global_norm)


class _Communication(ModuleView):
    def all_reduce(self, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        if _step.local_values is not None:
            is_own_share, _step.total = _step.total is None, tensor
            if is_own_share and tensor.isinf().any() and not all(part.isfinite().all() for part in _step.local_values):
                tensor.fill_(math.nan)
        return self.__wrapped__.all_reduce(tensor, *args, **kwargs)


def _wrap_group_norm(original: Function) -> Function:
    is_offloaded = "offload" in original.__name__

    def group_norm(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not _step.is_watched:
            return original(self, *args, **kwargs)
        # An offloaded optimizer has each parameter's norm by now, in float64, where a finite gradient's is finite.
        _step.local_values = self.norm_for_param_grads.values() if is_offloaded else args[0]
        _step.total = None
        try:
            norm = original(self, *args, **kwargs)
        finally:
            _step.local_values = None
        total = 0.0 if _step.total is None else float(_step.total)
        _step.overflowed |= math.isinf(total)
        # Some releases turn an overflowed norm into NaN, which clipping then spreads to the weights.
        if math.isnan(total) or (math.isinf(total) and math.isnan(norm) and self.clip_grad > 0):
            raise NonFiniteError
        return norm

    return group_norm


def _wrap_global_norm(original: Function) -> Function:
    def scaled_global_norm(self: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return original(self, *args, **kwargs)
        except RuntimeError:
            if _step.is_watched and _step.overflowed:  # "Got Long", from finite gradients whose norm overflowed.
                raise NonFiniteError from None
            raise

    return scaled_global_norm
