"""Records each repair: its edits at the call, and the values that would have to change for it not to be needed."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from dtype_autofix.context import tracers
from dtype_autofix.core.events import Fault, Repair, dtype_name
from dtype_autofix.core.tensors import base_of, is_tensor
from dtype_autofix.edits import casts, notice, refused_call
from dtype_autofix.edits.casts import Cast
from dtype_autofix.edits.refused_call import RefusedCall
from dtype_autofix.fix import records
from dtype_autofix.fix.records import CallId, FaultId, Form, Obstacle
from dtype_autofix.fix.trace.graph import ValueGraph, is_followed
from dtype_autofix.fix.trace.safe_edits import SafeEdits
from dtype_autofix.fix.trace.traced_call import TracedCall, Widening
from dtype_autofix.numerics import casting, view_copies
from dtype_autofix.recording.locations import absolute
from dtype_autofix.recording.records import Location
from dtype_autofix.source import handlers, layers, stack
from dtype_autofix.source.handler_bodies import Raised

_ONLY_HAND_ON = ("Sequential", "DataParallel", "DistributedDataParallel", "OptimizedModule")


class RepairRecorder:
    def __init__(self, graph: ValueGraph) -> None:
        self._graph, self._recorder = graph, graph.recorder
        self.count = 0
        self._ids: defaultdict[Fault, set[FaultId]] = defaultdict(set)
        """The calls at which each repair has been made, for when it is announced."""
        self._has_edits: dict[tuple[Any, ...], bool] = {}
        self._first_casts: dict[tuple[Any, ...], str] = {}

    def on_repair(self, fault: Fault, changed: list[Cast], traced: TracedCall | None) -> None:
        self.count += 1
        if fault in self._ids and torch._C._current_autograd_node() is not None:  # A checkpoint repeats its forward.
            return
        repair = fault.event
        assert isinstance(repair, Repair)
        call = traced.id if traced else self._graph.running_call("")[0]
        key = FaultId(call, fault.patch, (repair.subject, dtype_name(repair.found), dtype_name(repair.used)))
        self._ids[fault].add(key)
        self._recorder.count(key)
        templates = self._compare_with_the_edit(call, changed)
        # An edit may go into the caller of the faulty line, so each caller is looked at.
        callers = key, templates, *[frame.f_lasti for frame in stack.frames() if stack.is_users(frame)][:2]
        if callers not in self._has_edits:
            self._has_edits[callers] = bool(changed) and notice.can_be_written(repair) and not _a_test_wants_the_error()
            if self._has_edits[callers]:
                self._record_edits(key, changed, traced)
        dtypes = set(map(_dtype_of_a_plain_cast, changed, templates))
        wanted = dtypes.pop() if self._has_edits[callers] and repair.is_a_mismatch and len(dtypes) == 1 else None
        if traced:
            self._record_operands(key, traced, changed, wanted)
        else:
            self._recorder.write(records.OddOperands(key))

    def on_announcement(self, fault: Fault) -> None:
        if not isinstance(fault.event, Repair):
            self._recorder.write(records.WarningAnnounced(fault.as_plain_data()), fault[:2])
            return
        outside_any_call = FaultId(CallId(Location(fault.site), "", 0), fault.patch)
        for key in self._ids.get(Fault(*fault[:3])) or [outside_any_call]:
            self._recorder.write(records.FaultAnnounced(key, fault.as_plain_data()))

    def _compare_with_the_edit(self, call: CallId, changed: list[Cast]) -> tuple[str, ...]:
        """Check that one edit does what each repair of a call does, on every batch. Return the casts' templates."""
        if any(is_tensor(cast.old) and tracers.values_are_hidden(cast.old) for cast in changed):
            return tuple(cast.template() for cast in changed)
        templates = tuple(cast.template() if cast.is_done_by_its_template() else "" for cast in changed)
        for cast, template in zip(changed, templates):
            is_to_a_float = template.endswith((".to({dtype})", ".float()", ".double()")) and not cast.repair.result_cast
            kind, operand = "float" if is_to_a_float else template, (call, cast.name, getattr(cast.old, "dtype", None))
            if self._first_casts.setdefault(operand, kind) != kind:
                self._recorder.write(records.EditsRuledOut(call, Obstacle.VARYING_REPAIR))
        return templates

    def _record_edits(self, key: FaultId, changed: list[Cast], traced: TracedCall | None) -> None:
        running = [*map(layers.layer_of, layers.calls()), layers.outermost_model()]
        self._recorder.write(records.RunningModels(key, tuple(sorted({type(layer).__name__ for layer in running}))))
        if key.call.function in records.GIVE_AN_ARRAY and view_copies.is_the_array_written_to():
            self._recorder.write(records.EditsRuledOut(key.call, Obstacle.LOST_WRITE))
        elif (call := refused_call.locate(changed)) and refused_call.short_edits(call):
            self._record_each_form(key, call, traced.dtypes_that_need_it_too(changed[0].repair) if traced else ())
            if call.is_direct and (narrower := _narrower_dtype(changed)):
                repair = changed[0].repair._replace(found=changed[0].dtype, used=narrower)
                wide = [each for each in call.arguments if getattr(each.value, "dtype", None) is changed[0].dtype]
                if wide and all(each.node and type(base_of(each.value)) is Tensor for each in wide):
                    odd = [(Cast(each.value, None, each.name, repair), each) for each in wide]
                    self._record_each_form(key, call._replace(odd=odd), narrows=True)

    def _record_each_form(
        self, key: FaultId, call: RefusedCall, also: Collection[Any] = (), narrows: bool = False
    ) -> None:
        scope, cast = call.scope, call.odd[0][0]
        dtype = _dtype_of_a_plain_cast(cast, cast.template())
        instruction = absolute(key.call.site._replace(file=scope.file, line=scope.line)), scope.instruction
        for form in Form:
            safe = SafeEdits(call, key.call.function, form, also)
            edits = refused_call.short_edits(call) if form is Form.SHORT else safe.edits()
            if edits and (form is not Form.STOCK_LAYER or safe.layer_classes):
                edits = tuple(edit._replace(file=os.path.abspath(edit.file)) for edit in edits)
                details = instruction, narrows, not _casts_at_the_operator(call), safe.layer_classes
                self._recorder.write(records.EditsAtTheCall(key, edits, form, dtype_name(dtype or ""), *details))

    def _record_operands(self, key: FaultId, traced: TracedCall, changed: list[Cast], wanted: Any) -> None:
        narrower = _narrower_dtype(changed) if wanted else None
        odd = [tensor for cast in changed if is_tensor(cast.old) for tensor in _as_given(traced, cast.old)]
        # A weight, or anything that meets float64, is right as it is. Then the wider operand is the odd one.
        has_weights = any(isinstance(base_of(cast.old), torch.nn.Parameter) for cast in changed if narrower)
        are_too_wide = narrower is not None and (wanted is torch.float64 or has_weights)
        if narrower:
            wide = [each for each in traced.tensors if each.dtype is wanted]
            traced.widening = Widening(key, wide, narrower, are_too_wide)
            odd, wanted = (wide, narrower) if are_too_wide else (odd, wanted)
        values = [traced.values[id(tensor)] for tensor in odd]
        dtypes = {value: wanted for value in values if value and wanted}
        traced.dtypes_that_avoid_repair = {**(traced.dtypes_that_avoid_repair or {}), **dtypes}
        keys = tuple(value.key if value else None for value in values) or (None,)
        self._recorder.write(records.OddOperands(key, keys, wanted and dtype_name(wanted), are_too_wide))


def _a_test_wants_the_error() -> bool:
    """A patch that was asked for by name repairs under `pytest.raises` too, but the test must not be edited."""
    expected = handlers.find(Raised.of(RuntimeError, TypeError, ValueError), is_an_operator=False)
    return expected is not None and expected.is_of_a_test


def _dtype_of_a_plain_cast(cast: Cast, template: str) -> torch.dtype | None:
    dtypes = (torch.bool, cast.dtype) if is_tensor(cast.old) else ()
    return next((dtype for dtype in dtypes if template == casts.plain(dtype)), None)


def _narrower_dtype(changed: list[Cast]) -> torch.dtype | None:
    """The dtype from which a repair has widened some operands to that of the others, if it has."""
    repair, found = changed[0].repair, {getattr(cast.old, "dtype", None) for cast in changed}
    if repair.layer_operand or repair.is_of_a_write:  # There the wider dtype is the model's.
        return None
    dtypes = found.pop(), changed[0].dtype
    is_a_plain_mismatch = repair.is_a_mismatch and not repair.cast and not found and set(dtypes) <= set(casting.FLOATS)
    return dtypes[0] if is_a_plain_mismatch and casting.loses_precision(dtypes[1], dtypes[0]) else None


def _casts_at_the_operator(call: RefusedCall) -> bool:
    """Whether the edit does just what the repair did. Inside a library, an argument may have other uses."""
    if call.is_direct:
        return True
    running = [layers.layer_of(each) for each in layers.calls()]
    between = running[1 : [*map(id, running), id(call.layer)].index(id(call.layer)) + 1]
    is_handed_on = call.layer in running and all(type(each).__name__ in _ONLY_HAND_ON for each in between)
    are_the_operands = all(argument and base_of(argument.value) is base_of(cast.old) for cast, argument in call.odd)
    return is_handed_on and are_the_operands and type(running[0]).__module__.startswith("torch.")


def _as_given(traced: TracedCall, operand: Tensor) -> list[Tensor]:
    """The arguments that an operand came from. A function that is written in Python may have reshaped them."""
    alike = [each for each in traced.tensors if each.dtype is operand.dtype]
    return [each for each in alike if each is operand] or [each for each in alike if is_followed(each)]
