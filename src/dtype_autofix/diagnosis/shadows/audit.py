"""Decides what happens to the shadows at each operator, hooks the outputs, and stops when memory runs out."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch

from dtype_autofix.diagnosis import mode, pauses
from dtype_autofix.diagnosis.forward_locations import is_in_backward
from dtype_autofix.diagnosis.notes import Doubt
from dtype_autofix.diagnosis.operators import OperatorCall
from dtype_autofix.diagnosis.plain_tensors import is_plain
from dtype_autofix.diagnosis.reads import Reader
from dtype_autofix.diagnosis.shadows import kernels, updates
from dtype_autofix.diagnosis.shadows.follower import ShadowedCall
from dtype_autofix.diagnosis.shadows.outputs import Outputs
from dtype_autofix.diagnosis.shadows.store import ShadowStore
from dtype_autofix.diagnosis.shadows.table import DriftTable, DriftTables
from dtype_autofix.diagnosis.state import SharedState, is_a_device_error
from dtype_autofix.intercept import optimizers
from dtype_autofix.intercept.calls import BEFORE, Call
from dtype_autofix.intercept.guard import is_out_of_memory, warn_of_failure
from dtype_autofix.recording.findings import Gap
from dtype_autofix.recording.session import Session
from dtype_autofix.recording.sinks import Recorder

_CHOOSING = frozenset(["round", "floor", "ceil", "trunc", "sign", "floor_divide", "heaviside", "histc"])
"""Their results are choices, like integers and booleans. The shadows take those as the program has made them."""
_WITHOUT_VALUES = frozenset(["set", "resize", "resize_as", "view", "lift_fresh", "record_stream"])
_READING_METHODS = {"Tensor.tolist": "tolist", "Tensor.numpy": "numpy", "Tensor.__repr__": "print"}
_PATIENCE_IN_SECONDS = 2.0


class PrecisionAudit:
    def __init__(self, state: SharedState) -> None:
        self._state, self._session = state, Session("diagnose --precision")
        self._store, self._tables = ShadowStore(state.notes), DriftTables()
        self._outputs = Outputs(state, self._store, self._tables, self._fail)
        self._updates = updates.WeightUpdates(state.notes)
        self._lock = threading.RLock()
        self.is_running, state.shadows = True, self._store
        self._add_hooks()

    def add(self, recorder: Recorder, max_drift: float) -> None:
        self._tables.append(DriftTable(self._state, recorder, max_drift))
        if not self.is_running:
            self._tables.cannot_watch(Gap.SHADOWS_OUT_OF_MEMORY)

    def remove(self, recorder: Recorder) -> bool:
        """Finish a recorder's table, if it has one. Returns whether any other still needs the shadows."""
        for table in [each for each in self._tables if each.recorder is recorder]:
            self._tables.remove(table)
            table.finish()
        if not self._tables:
            self._stop()
            self._session.close()
        return bool(self._tables)

    def take_a_turn(self) -> Callable[[], None]:
        """Keep other threads' operators waiting, since threads that share a tensor also share its shadow.

        The function that is returned ends the turn. The wait has a limit: the holder may be waiting for this thread, or
        be gone after a fork.
        """
        while not ((lock := self._lock).acquire(False) or lock.acquire(timeout=_PATIENCE_IN_SECONDS)):
            if self._lock is lock:
                self._lock = threading.RLock()
        return lock.release

    def run(self, call: OperatorCall, run_operator: Callable[..., Any]) -> tuple[Any, list[Reader]]:
        """Run an operator of the program. Returns its result, and the reader that follows it with the shadows."""
        follow = self._safely(self._before_op, call)
        try:
            result = run_operator(call.operator, call.args, call.kwargs)
        except Exception as error:
            follow = None  # It holds shadows.
            # An operator for lists may have written to some of them already.
            if not self._make_room(error) or (call.operator.is_for_lists and call.operator.is_in_place):
                raise
            result = run_operator(call.operator, call.args, call.kwargs)
        return result, [self._follow_safely(follow, result)] if follow else []

    def before_an_unchecked_operator(self, function: Any, args: Any) -> None:
        # A broadcast often brings the values that are there already. If it does not, their shadow notices that.
        if "c10d" in getattr(function, "namespace", "") and "broadcast" not in function.name():
            self._safely(self._outputs.at_a_collective, args)

    def after_a_layer(self, layer: Any, returned: Any) -> None:
        self._outside_the_mode(self._outputs.at_the_end_of_a_layer, layer, returned)

    def compare_with_its_shadow(self, tensor: torch.Tensor) -> tuple[torch.Tensor, float | None]:
        """The shadow, or the tensor itself if it has none, and the drift, or None where that has no meaning."""
        end_turn = self.take_a_turn()
        try:
            return self._safely(self._outputs.of_a_layer, tensor) or (tensor, None)
        finally:
            end_turn()

    def _before_op(self, call: OperatorCall) -> Callable[[Any], Reader | None] | None:
        """Returns a function that takes the operator's result, if the shadows have anything to do with that."""
        operator = call.operator
        if operator.is_an_in_place_view or operator.makes_unwritten_memory or operator.name in _WITHOUT_VALUES:
            return None
        if self._updates.is_in_a_step():
            written = call.tensors_called(operator.written)
            return functools.partial(self._after_an_update, written) if written else None
        self._updates.note_weights(call.inputs)
        if operator.name == "local_scalar_dense":
            self._outputs.at_a_read("item", call.inputs)
            return None
        call.is_backward = is_in_backward()
        shadowed = ShadowedCall(call, self._state, self._store, self._tables)
        if operator.name == kernels.MOVES_WEIGHTS:
            return shadowed.follow_a_move()
        if gradients := updates.gradients_applied_by(shadowed):
            self._outputs.add_gradients("step", gradients)
        is_a_choice = operator.name in _CHOOSING or call.kwargs.get("rounding_mode")
        if gradients or is_a_choice or self._updates.writes_a_weight(shadowed):
            return shadowed.start_afresh
        shadowed.before_op()
        return shadowed.after_op

    def _after_an_update(self, written: list[torch.Tensor], returned: Any) -> None:
        self._store.restart_all(written)
        for notes in filter(None, map(self._state.notes.notes_for, written)):
            notes.doubt = notes.doubt or Doubt.TAKEN_OVER

    def _follow_safely(self, follow: Callable[[Any], Reader | None], result: Any) -> Reader:
        try:
            if self.is_running and (reader := follow(result)):
                yield from reader
        except Exception as error:
            self._fail(error)

    def _safely(self, function: Callable[..., Any], *args: Any) -> Any:
        try:
            with torch._C.DisableTorchFunction():
                return function(*args) if self.is_running else None
        except Exception as error:
            self._fail(error)
            return None

    def _fail(self, error: Exception) -> None:
        """After a failure, a shadow may hold anything."""
        if self.is_running and not self._make_room(error):
            self._store.give_up_all()
            self._store.have_let_values_out = True
            if not is_a_device_error(error):
                warn_of_failure(self._session.name, error)
            self._tables.cannot_watch(Gap.DEVICE_ERROR if is_a_device_error(error) else Gap.SHADOWS_FAILED)

    def _make_room(self, error: Exception) -> bool:
        """Free the shadows for good, if the error is a lack of memory."""
        if not (self.is_running and is_out_of_memory(error)):
            return False
        self._stop()
        self._tables.cannot_watch(Gap.SHADOWS_OUT_OF_MEMORY)
        return True

    def _stop(self) -> None:
        self.is_running, self._state.shadows = False, None
        self._store.have_let_values_out = True
        self._store.give_up_all()

    def _add_hooks(self) -> None:
        """`item` and its relatives are operators, and need no hook."""
        session, outputs = self._session, self._outputs
        session.on_fork(self._tables.forget)
        session.when_imported(
            "safetensors.torch",
            lambda module: session.add(module, "save_file", BEFORE, self._reading("save"), _is_watched),
        )
        session.add(torch, "save", BEFORE, self._reading("save"), _is_watched)
        session.add_to_builtins(
            torch, dict.fromkeys(_READING_METHODS, "self"), BEFORE, self._before_a_reading_method, _is_watched
        )
        before_an_address = functools.partial(self._show_first_argument, self._keep_a_copy)
        session.add_to_builtins(torch, {"Tensor.data_ptr": "self"}, BEFORE, before_an_address, _is_watched)
        session.add(
            torch.autograd,
            "backward",
            BEFORE,
            functools.partial(self._show_first_argument, outputs.at_backward),
            _is_watched,
        )
        optimizers.hook_before_update(
            session, functools.partial(self._show_first_argument, self._at_a_step), _is_watched
        )

    def _keep_a_copy(self, tensor: Any) -> None:
        """A kernel may write through the address. Weights are only read so, and a copy of them would be large."""
        if type(tensor) is torch.Tensor and is_plain(tensor) and (shadow := self._store.shadow_for(tensor)):
            shadow.keep_a_copy(tensor.detach())

    def _at_a_step(self, optimizer: Any) -> None:
        self._outputs.at_a_step(optimizer)
        self._updates.note_a_step()

    def _reading(self, through: str) -> Callable[[Call], None]:
        return functools.partial(self._show_first_argument, functools.partial(self._at_a_read, through))

    def _before_a_reading_method(self, call: Call) -> None:
        self._reading(_READING_METHODS[f"Tensor.{call.function.__name__}"])(call)

    def _at_a_read(self, through: str, value: Any) -> None:
        if not self._updates.is_in_a_step():
            self._outputs.at_a_read(through, value)

    def _show_first_argument(self, measure: Callable[[Any], None], call: Call) -> None:
        self._outside_the_mode(measure, call.get(call.names[0]))

    def _outside_the_mode(self, function: Callable[..., None], *args: Any) -> None:
        if pauses.may_read_values():
            resume, end_turn = mode.leave(), self.take_a_turn()
            try:
                self._safely(function, *args)
            finally:
                end_turn()
                resume()


def _is_watched(*_: Any, **__: Any) -> bool:
    return mode.is_on()
