"""Records each repair: its edits at the call, and the values that would have to change for it not to be needed."""

from __future__ import annotations

import os
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from dtype_autofix.core.events import Fault, Repair, dtype_name
from dtype_autofix.core.tensors import base_of, is_tensor
from dtype_autofix.edits import arguments, casts, notice, refused_call
from dtype_autofix.edits.casts import Cast
from dtype_autofix.edits.scope import Scope
from dtype_autofix.fix import records
from dtype_autofix.fix.records import CallId, FaultId
from dtype_autofix.fix.trace import candidates
from dtype_autofix.fix.trace.candidates import PossibleCast
from dtype_autofix.fix.trace.graph import ValueGraph, is_followed
from dtype_autofix.fix.trace.traced_call import TracedCall
from dtype_autofix.numerics import casting
from dtype_autofix.recording.records import Location
from dtype_autofix.source import handlers, layers, stack
from dtype_autofix.source.handler_bodies import Raised


class RepairRecorder:
    def __init__(self, graph: ValueGraph) -> None:
        self._graph, self._recorder = graph, graph.recorder
        self._ids: defaultdict[Fault, set[FaultId]] = defaultdict(set)
        """The calls at which each repair has been made, for when it is announced."""
        self._wanted_dtypes: dict[tuple[Any, ...], torch.dtype | None] = {}

    def on_repair(self, fault: Fault, changed: list[Cast], traced: TracedCall | None) -> None:
        if fault in self._ids and torch._C._current_autograd_node() is not None:  # A checkpoint repeats its forward.
            return
        repair = fault.event
        assert isinstance(repair, Repair)
        call = traced.id if traced else self._graph.running_call("")[0]
        key = FaultId(call, fault.patch, (repair.subject, dtype_name(repair.found), dtype_name(repair.used)))
        self._ids[fault].add(key)
        self._recorder.count(key)
        # An edit may go into the caller of the faulty line, so each caller is looked at.
        callers = key, *[frame.f_lasti for frame in stack.frames() if stack.is_users(frame)][:2]
        if callers not in self._wanted_dtypes:
            self._wanted_dtypes[callers] = self._record_edits(key, repair, changed)
        if traced:
            self._record_operands(key, traced, changed, self._wanted_dtypes[callers])
        else:
            self._recorder.write(records.OddOperands(key))

    def on_announcement(self, fault: Fault) -> None:
        if not isinstance(fault.event, Repair):
            self._recorder.write(records.WarningAnnounced(fault.as_plain_data()), fault[:2])
            return
        outside_any_call = FaultId(CallId(Location(fault.site), "", 0), fault.patch)
        for key in self._ids.get(Fault(*fault[:3])) or [outside_any_call]:
            self._recorder.write(records.FaultAnnounced(key, fault.as_plain_data()))

    def _record_edits(self, key: FaultId, repair: Repair, changed: list[Cast]) -> torch.dtype | None:
        """Returns the dtype that the operands need, if a plain cast to it is all that they need."""
        if not changed or not notice.can_be_written(repair) or _a_test_wants_the_error():
            return None
        for is_relative in False, True:
            if correction := refused_call.find(changed, is_relative):
                edits = tuple(edit._replace(file=os.path.abspath(edit.file)) for edit in correction.edits)
                self._recorder.write(
                    records.EditsAtTheCall(key, edits, is_relative, not correction.casts_at_the_operator)
                )
        running = [*map(layers.layer_of, layers.calls()), layers.outermost_model()]
        self._recorder.write(records.RunningModels(key, tuple(sorted({type(layer).__name__ for layer in running}))))
        dtypes = set(map(_dtype_of_a_plain_cast, changed))
        return dtypes.pop() if repair.is_a_mismatch and len(dtypes) == 1 else None

    def _record_operands(self, key: FaultId, traced: TracedCall, changed: list[Cast], wanted: Any) -> None:
        are_too_wide = wanted is not None and _widens_the_model(changed, wanted)
        if are_too_wide:
            odd, wanted = [each for each in traced.tensors if each.dtype is wanted], changed[0].old.dtype
            traced.too_wide_operands += odd
            for tensor in filter(is_followed, odd):
                self._make_a_value_of_the_argument(traced, tensor, wanted)
        else:
            odd = [tensor for cast in changed if is_tensor(cast.old) for tensor in _as_given(traced, cast.old)]
        values = [traced.values[id(tensor)] for tensor in odd]
        dtypes = {value: wanted for value in values if value and wanted}
        traced.dtypes_that_avoid_repair = {**(traced.dtypes_that_avoid_repair or {}), **dtypes}
        positions = tuple(index for index, tensor in enumerate(traced.tensors) if any(tensor is each for each in odd))
        keys = tuple(value.key if value else None for value in values) or (None,)
        self._recorder.write(records.OddOperands(key, keys, positions, wanted and dtype_name(wanted), are_too_wide))

    def _make_a_value_of_the_argument(self, traced: TracedCall, tensor: Tensor, wanted: torch.dtype) -> None:
        """So that an operand which is too wide can be narrowed at this call, if its origin is out of sight."""

        def find_casts() -> list[PossibleCast]:
            _, user = self._graph.running_call(traced.name)
            scope, callee = Scope(user), stack.callee_of(user)
            given = arguments.of_the_callee(scope, callee) if callee and not traced.id.location.library else []
            written = [each for each in given if each.value is tensor and each.node]
            return list(candidates.for_an_argument(scope, written[0], halves=[wanted])) if len(written) == 1 else []

        role = f"argument {[id(each) for each in traced.tensors].index(id(tensor))}"
        traced.values[id(tensor)] = self._graph.add(
            traced.id, role, tensor.dtype, [traced.values[id(tensor)]], find_casts
        )


def _a_test_wants_the_error() -> bool:
    """A patch that was asked for by name repairs under `pytest.raises` too, but the test must not be edited."""
    expected = handlers.find(Raised.of(RuntimeError, TypeError, ValueError), is_an_operator=False)
    return expected is not None and expected.is_of_a_test


def _dtype_of_a_plain_cast(cast: Cast) -> torch.dtype | None:
    template = cast.template() if is_tensor(cast.old) and cast.is_done_by_its_template() else ""
    return next((dtype for dtype in (torch.bool, cast.dtype) if template == casts.plain(dtype)), None)


def _widens_the_model(changed: list[Cast], dtype: torch.dtype) -> bool:
    """Whether the repair has upcast the model's tensors. Then the wider operand is the odd one."""
    narrower = {cast.old.dtype for cast in changed}
    if len(narrower) > 1 or not casting.loses_precision(dtype, narrower.pop()):
        return False
    if changed[0].repair.layer_operand or changed[0].repair.is_of_a_write:  # There the wider dtype is the model's.
        return False
    return dtype is torch.float64 or any(isinstance(base_of(cast.old), torch.nn.Parameter) for cast in changed)


def _as_given(traced: TracedCall, operand: Tensor) -> list[Tensor]:
    """The arguments that an operand came from. A function that is written in Python may have reshaped them."""
    alike = [each for each in traced.tensors if each.dtype is operand.dtype]
    return [each for each in alike if each is operand] or [each for each in alike if is_followed(each)]
