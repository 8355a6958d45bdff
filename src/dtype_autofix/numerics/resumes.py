"""Notices a run that has loaded a checkpoint of float32 weights into a half-precision model.

That is how a run resumes whose weights an earlier repair made float32. Loading has rounded them, and with them most of
what was learnt, so making them float32 again would hide the loss. The optimizer's saved moments give it away.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from dtype_autofix.core.engine import Change
from dtype_autofix.intercept import optimizers
from dtype_autofix.intercept.calls import Call, Decline
from dtype_autofix.intercept.rules import after
from dtype_autofix.numerics import casting

_rounded = WeakIdKeyDictionary()
"""For each optimizer, the ids of the weights that were float32 in its checkpoint. An optimizer need not be hashable."""


def changes() -> list[Change]:
    return [after(torch.optim.Optimizer, "load_state_dict", _note_rounded_weights)]


def has_rounded(optimizer: Any, weights: list[nn.Parameter]) -> bool:
    return not _rounded.get(optimizer, set()).isdisjoint(map(id, weights))


def refusal() -> Decline:
    return Decline(
        "this run resumes a checkpoint of float32 weights, and loading them into a half-precision model has rounded "
        "away their small updates.",
        "call model.float() before you load the checkpoint, or pass dtype=torch.float32 to from_pretrained.",
    )


def _note_rounded_weights(call: Call) -> None:
    optimizer = call.get("self")
    for weight, state in optimizers.saved_states(optimizer, call.get("state_dict")):
        # What was noted before stays: accelerate's `prepare` loads an optimizer's own, rounded state once more.
        if weight.dtype in casting.HALVES and any(_is_a_float32_moment(each, weight) for each in state.values()):
            _rounded.setdefault(optimizer, set()).add(id(weight))


def _is_a_float32_moment(value: Any, weight: nn.Parameter) -> bool:
    """The count of steps is a float32 scalar whatever the weights are."""
    return (
        isinstance(value, Tensor) and value.dtype is torch.float32 and value.dim() > 0 and value.shape == weight.shape
    )
