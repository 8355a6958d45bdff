"""Finds out from the gradients whether an optimizer is about to divide by a second moment that is 0 in float16."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from dtype_autofix.context import shards, tracers
from dtype_autofix.core.tensors import in_pieces
from dtype_autofix.intercept.calls import Call
from dtype_autofix.numerics import casting, values

_SECOND_MOMENTS = ("max_exp_avg_sq", "exp_avg_sq", "exp_inf", "square_avg", "sum")
_PIECES_OF_THE_LARGEST = 16


def is_at_risk(optimizer: Any) -> bool:
    """This is asked at each step and not once, because DeepSpeed and others swap in float32 weights later."""
    return any(map(_is_at_risk, optimizer.param_groups))


def _is_at_risk(group: dict[str, Any]) -> bool:
    eps = group.get("eps")
    if isinstance(eps, (int, float)) and eps <= casting.LARGEST_THAT_IS_ZERO_IN_FLOAT16:
        for weight in group["params"]:
            if weight.dtype is torch.float16 and weight.requires_grad and not tracers.values_are_hidden(weight):
                return True
    return False


def would_be_ruined(call: Call) -> bool:
    """The repair and the warning both ask, and the gradients are read once."""
    notes = call.get("notes")
    if "would be ruined" not in notes:
        with torch.no_grad(), values.unobserved():
            notes["would be ruined"] = _read_gradients(call.get("optimizer"))
    return notes["would be ruined"]


def _read_gradients(optimizer: Any) -> bool:
    groups = filter(_is_at_risk, optimizer.param_groups)
    weights = [
        (group, w) for group in groups for w in group["params"] if w.dtype is torch.float16 and w.grad is not None
    ]
    # A fused step allocates nothing, so the job may have no room for float32 copies of its largest weight.
    size = max((shards.local(weight).numel() for _, weight in weights), default=0) // _PIECES_OF_THE_LARGEST
    by_device: dict[torch.device, list[Tensor]] = {}
    for group, weight in weights:
        for piece in in_pieces(_operands_of_the_update(optimizer, weight), size):
            by_device.setdefault(weight.device, []).append(_divides_by_zero(optimizer, group, *piece))
    return any(values.read(torch.stack(verdicts).any()) for verdicts in by_device.values())


def _operands_of_the_update(optimizer: Any, weight: Tensor) -> list[Tensor]:
    """This rank's gradient, second moment and weight, in one shape."""
    state, gradient = optimizer.state.get(weight, {}), weight.grad
    moment = next((shards.local(state[name]) for name in _SECOND_MOMENTS if name in state), None)
    if gradient.is_sparse:  # Only the rows that have a gradient are updated, and they have no weight decay.
        gradient = gradient.coalesce()
        moment, gradient, weight = (
            None if moment is None else moment[tuple(gradient.indices())],
            gradient.values(),
            None,
        )
    gradient = shards.local(gradient)
    zeros = gradient.new_zeros(()).expand_as(gradient)
    return [gradient, zeros if moment is None else moment, zeros if weight is None else shards.local(weight)]


def _divides_by_zero(optimizer: Any, group: dict[str, Any], gradient: Tensor, moment: Tensor, weight: Tensor) -> Tensor:
    gradient = gradient.float()
    if (scale := getattr(optimizer, "grad_scale", None)) is not None:  # A fused optimizer unscales for itself.
        gradient = gradient / scale.to(gradient.device)
    is_decoupled = group.get("decoupled_weight_decay") or any("AdamW" in k.__name__ for k in type(optimizer).__mro__)
    if group.get("weight_decay") and not is_decoupled:
        gradient = gradient + group["weight_decay"] * weight
    decay = group["betas"][1] if "betas" in group else group.get("alpha", group.get("rho", 1.0))
    is_adamax = isinstance(optimizer, torch.optim.Adamax)
    added = gradient.abs() if is_adamax else gradient.square() * (1 - decay or 1.0)
    is_zero = (moment.float() * decay + added).half() == 0
    # A fused step adds eps in float32, so it survives a gradient of 0. What ruins it is a moment that it forgets.
    return (is_zero & (gradient != 0) if group.get("fused") else is_zero).any()
