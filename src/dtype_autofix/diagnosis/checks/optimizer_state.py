"""Finds an optimizer's own float32 state that torch has rounded as it loaded a checkpoint."""

from __future__ import annotations

import time
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dtype_autofix.core.events import dtype_name
from dtype_autofix.diagnosis.checks.base import Check
from dtype_autofix.diagnosis.state import SharedState
from dtype_autofix.intercept import optimizers
from dtype_autofix.intercept.calls import AFTER, Call
from dtype_autofix.numerics import casting
from dtype_autofix.recording.findings import OptimizerStateRounded, Symptom
from dtype_autofix.recording.records import Location


class _Load(NamedTuple):
    """One call of `load_state_dict`, with the entries that were float32 in the checkpoint."""

    optimizer_class: str
    state: Any
    entries: list[tuple[Tensor, str]]
    location: Location
    time: float

    def symptoms(self) -> Iterator[Symptom]:
        for weight, name in self.entries:
            if (dtype := getattr(self.state.get(weight, {}).get(name), "dtype", None)) in casting.HALVES:
                yield OptimizerStateRounded(
                    self.location, "load_state_dict", dtype_name(dtype), self.optimizer_class, name
                )


class OptimizerStateCheck(Check):
    """The program may yet put the state back, so the verdict waits for the next step or for the optimizer's end."""

    def __init__(self, state: SharedState) -> None:
        super().__init__(state)
        self._loads: dict[int, tuple[_Load, weakref.finalize[Any, Any]]] = {}
        state.session.add(torch.optim.Optimizer, "load_state_dict", AFTER, self._note_a_load)
        state.session.on_close(lambda: [finalizer.detach() for _, finalizer in self._loads.values()])
        optimizers.hook_before_update(
            state.session, lambda call: self._decide(id(call.args[0])), lambda optimizer: id(optimizer) in self._loads
        )

    def undecided(self) -> list[tuple[Symptom, float]]:
        return [(symptom, load.time) for load, _ in list(self._loads.values()) for symptom in load.symptoms()]

    def _note_a_load(self, call: Call) -> None:
        optimizer, saved = call.args[0], call.args[1] if call.args[1:] else call.kwargs["state_dict"]
        if optimizers.stock_class_of(optimizer):  # Those need their state in the dtype of the weights.
            return
        entries = [
            (weight, name)
            for weight, state in optimizers.saved_states(optimizer, saved)
            for name, value in state.items()
            if isinstance(value, Tensor) and value.dtype is torch.float32
        ]
        load = _Load(type(optimizer).__name__, optimizer.state, entries, self.state.locator.here(), time.time())
        self._loads[id(optimizer)] = load, weakref.finalize(optimizer, self._decide, id(optimizer))

    def _decide(self, optimizer_id: int) -> None:
        if pending := self._loads.pop(optimizer_id, None):
            load, finalizer = pending
            finalizer.detach()
            for symptom in load.symptoms():
                self.state.report(symptom, load.time)
