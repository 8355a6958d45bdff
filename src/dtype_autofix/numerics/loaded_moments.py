"""Keeps a checkpoint's float32 moments from when it is loaded until the first step.

When a repaired run resumes, torch casts them to the weights, which are still float16, and there they vanish.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from dtype_autofix.core.engine import Change
from dtype_autofix.intercept import optimizers
from dtype_autofix.intercept.calls import Call
from dtype_autofix.intercept.rules import after
from dtype_autofix.numerics import casting

_loaded = WeakIdKeyDictionary()
"""For each optimizer and each of its weights, the moments by name. An optimizer need not be hashable."""


def changes() -> list[Change]:
    return [
        after(torch.optim.Optimizer, "load_state_dict", _keep),
        optimizers.after_step(_let_go, when=_loaded.__contains__),
    ]


def unrounded(optimizer: Any, weight: nn.Parameter, name: str, moment: Tensor) -> Tensor:
    """The moment in float32: as it was in the checkpoint, unless the program has changed it since."""
    loaded = _loaded.get(optimizer, {}).get(weight, {}).get(name)
    if loaded is not None and torch.equal(loaded.to(moment), moment):
        return loaded.to(moment.device, copy=True)
    return moment.float()


def came_from_float32(optimizer: Any, weights: list[nn.Parameter]) -> bool:
    """Whether the run resumes a checkpoint in which these weights were float32."""
    return any(weight in _loaded.get(optimizer, {}) for weight in weights)


def _keep(call: Call) -> None:
    optimizer, saved = call.get("self"), call.get("state_dict")
    # What was kept before stays: accelerate's `prepare` loads an optimizer's own, rounded state once more.
    kept = _loaded.setdefault(optimizer, {})
    for weight, state in optimizers.saved_states(optimizer, saved):
        if weight.dtype in casting.HALVES and (moments := _float32_moments(state, weight)):
            # bfloat16 has float32's range, so its moments survive the cast.
            kept.setdefault(weight, {}).update(_on_the_host(moments) if weight.dtype is torch.float16 else {})


def _on_the_host(moments: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: value.cpu() for name, value in moments.items()}


def _float32_moments(state: dict[str, Any], weight: nn.Parameter) -> dict[str, Tensor]:
    return {
        name: value
        for name, value in state.items()
        if isinstance(value, Tensor) and value.dtype is torch.float32 and value.shape == weight.shape
    }


def _let_go(call: Call) -> None:
    _loaded.pop(call.get("optimizer"), None)
