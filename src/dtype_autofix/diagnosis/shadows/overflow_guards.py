"""Keeps the shadows out of a program's guards against float16's overflow, which a run in float32 would not meet."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from dtype_autofix.diagnosis.operators import OperatorCall

CLAMPS = frozenset(["clamp", "clamp_max", "clamp_min", "minimum", "maximum", "hardtanh"])
REPLACING = frozenset(["where", "masked_fill", "index_put"])
_NEAR_THE_LIMIT, _LIMIT = 6e4, torch.finfo(torch.float16).max
"""T5 clamps at 1,000 below the limit."""


def lift_bounds(wide: OperatorCall, follows_a_fault: bool) -> None:
    """Make the bounds of a clamp on shadows infinite, if they are at float16's limit.

    A lower bound by itself is how attention keeps a sum of masks finite, and float32 has its own for that.
    """
    name = wide.operator.name
    is_only_a_floor = name in ("clamp_min", "maximum") or (name == "clamp" and wide.by_name().get("max") is None)
    if follows_a_fault or not is_only_a_floor:
        wide.args = [*wide.args[:1], *map(_lifted, wide.args[1:])]


def _lifted(bound: Any) -> Any:
    if isinstance(bound, Tensor) and bound.is_floating_point() and bound.numel() == 1:
        return torch.where((bound.abs() >= _NEAR_THE_LIMIT) & (bound.abs() <= _LIMIT), bound * math.inf, bound)
    return bound * math.inf if type(bound) in (int, float) and _NEAR_THE_LIMIT <= abs(bound) <= _LIMIT else bound


def before_a_replacement(real: Tensor, shadow: Tensor) -> Callable[[Tensor, Tensor], None]:
    """For an operand after an overflow, as in `x[x.isinf()] = 0`. Returns a function for the result and its shadow.

    If the operator has replaced nothing but inf and NaN, that gives the shadow its own values back.
    """
    real, shadow = real.clone(), shadow.clone()

    def put_back(result: Tensor, results_shadow: Tensor) -> None:
        if result.shape == real.shape:
            is_lost = ~real.isfinite()
            is_a_guard = (is_lost | (result == real)).all()
            results_shadow.copy_(torch.where(is_a_guard & is_lost & shadow.isfinite(), shadow, results_shadow))

    return put_back
