"""Learns from the gradient norm, which DeepSpeed all-reduces anyway, whether any rank's gradients are not finite.

DeepSpeed reports every bad norm alike, but an infinite one may come from huge finite gradients, which train today.
So a rank whose gradients are infinite sends NaN, and a sum of NaN then means the same on every rank.
"""

from __future__ import annotations

import functools
import math
import threading
from collections.abc import Iterable, Iterator
from types import ModuleType
from typing import Any

import torch

from dtype_autofix.authoring import Call, Change, Plan, RetryInOuterRule, View, before, on_refusal


class NonFiniteError(RetryInOuterRule):
    """Leaves `step` before it has changed anything, at the same point on every rank."""


class _Step(threading.local):
    is_watched = False
    overflowed = False
    local_values: Iterable[torch.Tensor] | None = None
    total: torch.Tensor | None = None


_step = _Step()


def watch(is_watched: bool) -> None:
    _step.is_watched, _step.overflowed = is_watched, False


def changes(module: ModuleType, optimizer: type) -> Iterator[Change]:
    communication = View(module, "dist", "all_reduce")
    yield before(communication, {"all_reduce": "tensor"}, _send_nan_for_infinite_gradients, when=_is_summing_a_norm)
    yield communication
    for name in "get_grad_norm_direct", "complete_grad_norm_calculation_for_cpu_offload":
        yield before(optimizer, name, _watch_group_norm, when=lambda *_, **__: _step.is_watched)
    if hasattr(optimizer, "scaled_global_norm"):
        yield on_refusal(optimizer, "scaled_global_norm", _refuse_overflowed_norm)


def _is_summing_a_norm(*args: Any, **kwargs: Any) -> bool:
    return _step.local_values is not None


def _send_nan_for_infinite_gradients(call: Call) -> None:
    is_own_share, _step.total = _step.total is None, call.get("tensor")
    if (
        is_own_share
        and _step.total.isinf().any()
        and not all(part.isfinite().all() for part in _step.local_values or ())
    ):
        _step.total.fill_(math.nan)


def _watch_group_norm(call: Call) -> Plan:
    optimizer, is_offloaded = call.args[0], "offload" in call.function.__name__
    # An offloaded optimizer has each parameter's norm by now, in float64, where a finite gradient's is finite.
    _step.local_values = optimizer.norm_for_param_grads.values() if is_offloaded else call.args[1]
    _step.total = None
    return Plan(cleanup=lambda: setattr(_step, "local_values", None), finish=functools.partial(_checked, optimizer))


def _checked(optimizer: Any, norm: Any) -> Any:
    total = 0.0 if _step.total is None else float(_step.total)
    _step.overflowed |= math.isinf(total)
    # Some releases turn an overflowed norm into NaN, which clipping then spreads to the weights.
    if math.isnan(total) or (math.isinf(total) and math.isnan(norm) and optimizer.clip_grad > 0):
        raise NonFiniteError
    return norm


def _refuse_overflowed_norm(call: Call) -> None:
    """The error is "Got Long", from finite gradients whose norm overflowed."""
    if _step.is_watched and _step.overflowed:
        raise NonFiniteError
