"""Gives each step of an optimizer float32 copies of its bfloat16 weights, and keeps them whole across checkpoints."""

from __future__ import annotations

from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from dtype_autofix.authoring import (
    Call,
    Change,
    Plan,
    Repair,
    after,
    before,
    dynamo,
    master_weights,
    optimizers,
    size_in_words,
)

from .swap import Swap

_announced = WeakIdKeyDictionary()


def changes(module: ModuleType) -> list[Change]:
    """torch puts its wrapper for hooks around ours, so the program's hooks see the real weights.

    Hooks of our own would not do, because nothing runs them after a step that raises.
    """
    kinds = optimizers.stock_classes(torch.optim if module is torch else module)
    steps = [before(kind, "step", _step_the_copies, when=_has_bfloat16_weights) for kind in kinds]
    return [*steps, after(torch.optim.Optimizer, "load_state_dict", _undo_rounding)]


def _has_bfloat16_weights(optimizer: Any, *_: Any, **__: Any) -> bool:
    return not dynamo.is_tracing() and bool(master_weights.trainable(optimizer, [torch.bfloat16]))


def _step_the_copies(call: Call) -> Plan | None:
    optimizer, repairs = call.args[0], []
    if not optimizers.stock_class_of(optimizer):
        return None
    swap = Swap(optimizer)
    if closure := optimizers.closure_of(call.args, call.kwargs):
        call = call.replace({1 if len(call.args) > 1 else "closure": swap.undone_during(closure)})
    if optimizer not in _announced:
        size = size_in_words(4 * sum(map(Tensor.numel, master_weights.trainable(optimizer, [torch.bfloat16]))))
        detail = f"the copies take {size}, as do each optimizer moment and, during a step, the gradients"
        repairs = [Repair("the weights that the optimizer steps", torch.bfloat16, torch.float32, detail=detail)]

    def commit() -> None:
        swap.begin()
        _announced[optimizer] = True

    return Plan(repairs, commit=commit, call=call, cleanup=swap.end)


def _undo_rounding(call: Call) -> None:
    """torch has cast the checkpoint's state to the dtype of the weights."""
    optimizer, saved = call.get("self"), call.get("state_dict")
    if not optimizers.stock_class_of(optimizer):
        return
    for weight, as_saved in optimizers.saved_states(optimizer, saved):
        if weight.dtype is torch.bfloat16:
            state = optimizer.state[weight]
            state.update({name: _unrounded(state.get(name), value) for name, value in as_saved.items()})


def _unrounded(loaded: Any, saved: Any) -> Any:
    if isinstance(loaded, list):
        return list(map(_unrounded, loaded, saved))
    if isinstance(loaded, Tensor) and isinstance(saved, Tensor) and loaded.dtype is torch.bfloat16:
        return saved.to(loaded.device, copy=True) if saved.dtype is torch.float32 else loaded
    return loaded
