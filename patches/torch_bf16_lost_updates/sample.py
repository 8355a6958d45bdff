"""A few thousand weights, taken before a step and judged after it."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from dtype_autofix.authoring import casting, optimizers, shards, tracers

_SIZE = 4096


def is_adam(optimizer: Any) -> bool:
    return getattr(optimizers.stock_class_of(optimizer), "__name__", "") in ("Adam", "AdamW")


class _Part(NamedTuple):
    group: dict[str, Any]
    peak_rate: float
    weight: Tensor
    positions: Tensor
    before: Tensor
    has_gradient: Tensor


class Sample:
    def __init__(self, groups: list[dict[str, Any]], peak_rates: list[float]) -> None:
        rows = [(*pair, w) for pair in zip(groups, peak_rates) if pair[1] > 0 for w in pair[0]["params"]]
        rows = [row for row in rows if _is_updated(row[2])]
        # The positions are evenly spaced, so no random number is drawn. An odd stride does not stay in one column.
        stride, start = sum(shards.local(weight).numel() for *_, weight in rows) // _SIZE | 1, 0
        self._parts = []
        for group, rate, weight in rows:
            size = shards.local(weight).numel()
            if start < size:
                positions = torch.arange(start, size, stride, device=weight.device)
                before, gradient = _taken(weight, positions), _taken(weight.grad, positions)
                self._parts.append(_Part(group, rate, weight, positions, before, gradient != 0))
            start = (start - size) % stride

    def share_lost(self, optimizer: Any) -> float:
        """The share is of the weights that had a gradient, since an unused row of an embedding has nothing to lose."""
        if not self._parts:
            return 0.0
        device, counts = self._parts[0].before.device, []
        for part in self._parts:
            after = _after_adam(optimizer, part) if is_adam(optimizer) else _taken(part.weight, part.positions)
            counts.append(
                torch.stack([(after == part.before) & part.has_gradient, part.has_gradient]).sum(1).to(device)
            )
        lost, updated = torch.stack(counts).sum(0).tolist()
        return lost / max(updated, 1)


def _is_updated(weight: Tensor) -> bool:
    if weight.dtype is not torch.bfloat16 or weight.grad is None or weight.grad.is_sparse:
        return False
    is_a_parameter = casting.is_castable(weight) or hasattr(weight, "_is_flat_param")
    return is_a_parameter and not tracers.values_are_hidden(weight)


def _taken(tensor: Tensor, positions: Tensor) -> Tensor:
    return shards.local(tensor).take(positions)


def _after_adam(optimizer: Any, part: _Part) -> Tensor:
    """The weights as they would be if this step had been taken at the peak rate."""
    state, (beta1, beta2) = optimizer.state[part.weight], part.group["betas"]
    second_name = "max_exp_avg_sq" if "max_exp_avg_sq" in state else "exp_avg_sq"
    first, second = (_taken(state[name], part.positions).float() for name in ("exp_avg", second_name))
    step = state["step"]
    update = first / (1 - beta1**step) / ((second / (1 - beta2**step)).sqrt() + part.group["eps"])
    return (part.before - part.peak_rate * update).bfloat16()
