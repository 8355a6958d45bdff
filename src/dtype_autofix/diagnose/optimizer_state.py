"""Finds an optimizer's own float32 state that torch has rounded as it loaded a checkpoint."""

from __future__ import annotations

import weakref
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from dtype_autofix.core.events import dtype_name
from dtype_autofix.diagnose import findings, places
from dtype_autofix.intercept import optimizers, targets
from dtype_autofix.intercept.calls import AFTER, Call
from dtype_autofix.numerics import casting

_BY_HAND = "after load_state_dict, put the checkpoint's float32 tensors back into optimizer.state."
_checks = WeakIdKeyDictionary()


def watch() -> None:
    targets.add_internal_hook(torch.optim.Optimizer, "load_state_dict", AFTER, _note_float32_state)
    optimizers.before_update(lambda call: _checks.pop(call.args[0])(), when=_checks.__contains__).apply("diagnose")


def _note_float32_state(call: Call) -> None:
    """The optimizers of torch need their state in the dtype of the weights."""
    optimizer, saved = call.args[0], call.args[1] if call.args[1:] else call.kwargs["state_dict"]
    if optimizers.stock_class_of(optimizer):
        return
    names = [
        (weight, name)
        for weight, state in optimizers.saved_states(optimizer, saved)
        for name, value in state.items()
        if isinstance(value, Tensor) and value.dtype is torch.float32
    ]
    # The program may yet put the state back, so the verdict waits for the next step or for the optimizer's end.
    _checks[optimizer] = weakref.finalize(optimizer, _check, type(optimizer), optimizer.state, names, places.here())


def _check(kind: type, state: Any, names: list[tuple[Tensor, str]], place: places.Place) -> None:
    for weight, name in names:
        if (dtype := getattr(state.get(weight, {}).get(name), "dtype", None)) in casting.HALVES:
            message = (
                f"load_state_dict rounded {kind.__name__}'s float32 state {name!r} to {dtype_name(dtype)}, "
                "so small updates to it are lost from now on."
            )
            findings.tell(findings.Finding("updates_lost", "load_state_dict", dtype, message, _BY_HAND), place)
