"""Measures the drift in full, at the places where numbers leave torch or leave a model."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from dtype_autofix.core.tensors import tensors_in
from dtype_autofix.diagnosis import reads
from dtype_autofix.diagnosis.checks.causes import Cause, Trail
from dtype_autofix.diagnosis.plain_tensors import is_plain, is_whole, named_tensors_in
from dtype_autofix.diagnosis.shadows import drift, store, table
from dtype_autofix.diagnosis.shadows.store import ShadowStore
from dtype_autofix.diagnosis.shadows.table import DriftTables, Measurement
from dtype_autofix.diagnosis.state import SharedState
from dtype_autofix.numerics import casting
from dtype_autofix.recording.findings import Gap, Output
from dtype_autofix.recording.locations import absolute
from dtype_autofix.source import layers, stack


class Outputs:
    def __init__(
        self, state: SharedState, shadows: ShadowStore, tables: DriftTables, on_error: Callable[[Exception], None]
    ) -> None:
        self._state, self._store, self._tables, self._on_error = state, shadows, tables, on_error

    def at_a_read(self, through: str, value: Any) -> None:
        tensors = [tensor for _, tensor in named_tensors_in(value)]
        if through != "loss" and any(map(self._store.shadow_for, tensors)):
            self._store.have_let_values_out = True
            self._store.have_saved_values |= through == "save"
        self._add(Output(through, site := absolute(stack.users_site())), tensors)
        if through not in ("save", "collective") and any(map(self._has_an_unexplained_nan, tensors)):
            self._tables.cannot_watch(Gap.SOURCE_OF_A_NAN, str(site))

    def _has_an_unexplained_nan(self, tensor: Tensor) -> bool:
        """Such as a constant that a comparison has picked. It has no row, since its shadow is NaN too."""
        notes = self._state.notes.notes_for(tensor)
        is_suspect = (
            notes
            and (notes.doubt or tensor.dtype in casting.HALVES)
            and type(notes.tag) is not Trail
            and tensor.dtype in casting.FLOATS
        )
        return bool(is_suspect and not self._store.shadow_for(tensor) and tensor.isnan().any())

    def at_the_end_of_a_layer(self, layer: Any, returned: Any) -> None:
        """Only the outermost counts. The stack tells which that is, also after a forward that ended in an exception."""
        calls = (frame for frame in stack.frames() if frame.f_code.co_name == layers.CALL)
        call = next(calls, None)
        if call is None or next(calls, None) or torch._C._current_autograd_node():
            return
        mask = stack.variables_of(call).get("kwargs", {}).get("attention_mask")
        for field, tensor in named_tensors_in(returned):
            is_padded = is_plain(mask) and mask.dim() == 2 and tensor.dim() > 2 and tensor.shape[:2] == mask.shape
            kept = mask.to(tensor.device) != 0 if is_padded else None
            self._add(Output("model", absolute(stack.users_site()), type(layer).__name__, field), [tensor], kept)

    def of_a_layer(self, tensor: Tensor) -> tuple[Tensor, float | None]:
        """Measure a layer's result for its row. It has not left the model yet, so that makes no finding."""
        if (shadow := self._store.shadow_for(tensor)) is None or (past := shadow.history) is None:
            return tensor, 0.0
        wide = shadow.view_for(tensor)
        fingerprint, *sums = reads.read([shadow.sample_of_storage(tensor), *drift.sums_of(tensor, wide)])
        if shadow.is_stale(fingerprint):
            return tensor, None
        measured = drift.of_tensors(tensor, wide, sums, has_overflowed=past.cause is not None)
        return wide, measured.share if measured.size and not past.is_zero else None

    def at_backward(self, losses: Any) -> None:
        if not torch._C._current_autograd_node():  # A checkpoint calls backward too.
            self._judge_gradients()
            self.at_a_read("loss", losses)

    def at_a_step(self, optimizer: Any) -> None:
        gradients = [weight.grad for group in optimizer.param_groups for weight in group["params"]]
        self.add_gradients("step", filter(is_plain, gradients))
        self._judge_gradients()

    def at_a_collective(self, args: Any) -> None:
        """Other ranks' shadows are not sent along, so these end here."""
        tensors = [each for each in tensors_in(args) if is_plain(each) and self._store.shadow_for(each)]
        if torch._C._current_autograd_node():
            self.add_gradients("averaging", tensors)
        else:
            self.at_a_read("collective", tensors)
        for tensor in tensors:
            self._tables.cannot_watch(Gap.COLLECTIVE)
            self._store.give_up(tensor)

    def add_gradients(self, through: str, gradients: Iterable[Tensor]) -> None:
        if measurement := self._measure(gradients):
            for each in self._tables:
                each.add_gradients(Output(through, absolute(stack.users_site())), measurement)

    def _judge_gradients(self) -> None:
        for each in self._tables:
            each.judge_gradients()

    def _add(self, output: Output, tensors: Iterable[Tensor], kept: Tensor | None = None) -> None:
        if (measurement := self._measure(tensors, kept)) and not self._state.locator.is_in_a_repair():
            for each in self._tables:  # Quantities are told apart by where they were computed.
                each.add(output, measurement, quantity=measurement.history.latest.location)

    def _measure(self, tensors: Iterable[Tensor], kept: Tensor | None = None) -> Measurement | None:
        """`kept` selects the positions that are not padding."""
        found: list[Measurement] = []
        reads.run_together([self._measure_one(each.detach(), kept, found) for each in tensors], self._on_error)
        return table.combined(found) if found else None

    def _measure_one(self, tensor: Tensor, kept: Tensor | None, found: list[Measurement]) -> reads.Reader:
        shadow = self._store.shadow_for(tensor)
        if shadow is None or (past := shadow.history) is None:
            return
        unseen_writes = shadow.adopt_unseen_writes(tensor)
        real, wide = (store.as_real(each if kept is None else each[kept]) for each in (tensor, shadow.view_for(tensor)))
        if not real.numel():
            return
        fingerprint, *values = yield [shadow.sample_of_storage(tensor), *unseen_writes, *drift.sums_of(real, wide)]
        if (is_stale := shadow.is_stale(fingerprint)) or any(values[: len(unseen_writes)]):
            self._tables.cannot_watch(Gap.WRITE_WITHOUT_OPERATOR)
        if is_stale:
            self._store.give_up(tensor)
            return
        measured = drift.of_tensors(real, wide, values[len(unseen_writes) :], has_overflowed=past.cause is not None)
        has_a_meaning = (
            measured.size and not past.is_zero and (measured.share <= drift.NOISE or past.is_lost or past.cause)
        )
        if measured.non_finite:
            found.append(
                Measurement(
                    measured if has_a_meaning else measured._replace(error=0.0),
                    past,
                    self._cause_of(tensor) or past.cause,
                )
            )
        elif has_a_meaning:
            found.append(Measurement(measured, past if is_whole(tensor) else past.of_a_part(measured), past.cause))

    def _cause_of(self, tensor: Tensor) -> Cause | None:
        """An inf or a NaN that leaves, and that float32 would not have, can no longer turn out to be harmless."""
        trail = self._state.notes.notes_for(tensor).tag
        if type(trail) is not Trail or self._state.locator.is_in_a_repair():
            return None
        trail.report()
        return trail.causes[0]
