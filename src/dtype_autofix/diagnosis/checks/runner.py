"""Shows each operator's results to the checks that apply to it."""

from __future__ import annotations

import contextlib
import copy
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import has_torch_function_unary

from dtype_autofix.advice import lines
from dtype_autofix.diagnosis import reads
from dtype_autofix.diagnosis.checks.base import Check, Result
from dtype_autofix.diagnosis.checks.causes import PendingCauses
from dtype_autofix.diagnosis.checks.dtype_origin import DtypeOriginCheck
from dtype_autofix.diagnosis.checks.float64_spread import Float64SpreadCheck
from dtype_autofix.diagnosis.checks.float_masks import FloatMaskCheck
from dtype_autofix.diagnosis.checks.imaginary_parts import ImaginaryPartCheck
from dtype_autofix.diagnosis.checks.lost_updates import LostUpdateCheck
from dtype_autofix.diagnosis.checks.no_gradient import NoGradientCheck
from dtype_autofix.diagnosis.checks.nonfinite import NonFiniteCheck
from dtype_autofix.diagnosis.checks.optimizer_state import OptimizerStateCheck
from dtype_autofix.diagnosis.checks.running_statistics import RunningVarianceCheck
from dtype_autofix.diagnosis.checks.weight_updates import WeightUpdateCheck
from dtype_autofix.diagnosis.checks.whole_numbers import WholeNumberCheck
from dtype_autofix.diagnosis.checks.wrapped_integers import WrappedIntegerCheck
from dtype_autofix.diagnosis.checks.zero_constants import ZeroConstantCheck
from dtype_autofix.diagnosis.forward_locations import is_in_backward
from dtype_autofix.diagnosis.notes import UNWRITTEN
from dtype_autofix.diagnosis.operators import Operator, OperatorCall
from dtype_autofix.diagnosis.plain_tensors import is_plain, is_whole
from dtype_autofix.diagnosis.state import SharedState
from dtype_autofix.recording.findings import Symptom
from dtype_autofix.recording.sinks import Recorder

_GRADIENT_DTYPES = (torch.float32, torch.bfloat16)


class CheckRunner:
    def __init__(self, state: SharedState) -> None:
        self._state, self._causes = state, PendingCauses(state)
        self.origins, self._nonfinite = DtypeOriginCheck(state), NonFiniteCheck(state, self._causes)
        # Where two checks tag one result, the later one wins.
        self._checks = (
            self.origins,
            NoGradientCheck(state),
            WholeNumberCheck(state),
            WrappedIntegerCheck(state, self._causes),
            LostUpdateCheck(state),
            RunningVarianceCheck(state),
            self._nonfinite,
            ZeroConstantCheck(state, self._causes),
            Float64SpreadCheck(state),
            FloatMaskCheck(state),
            ImaginaryPartCheck(state),
            OptimizerStateCheck(state),
        )
        WeightUpdateCheck(state, self._causes)
        self._applicable: dict[tuple[Operator, torch.dtype, bool, bool], list[Check]] = {}

    def before_op(self, call: OperatorCall) -> Sequence[OperatorCall]:
        """Prepare the checks of a call that writes to its operands. For any other, that can wait until it has run."""
        return self._state.safely(self._prepare_for_writes, call) or ()

    def after_op(
        self, call: OperatorCall, rows: Sequence[OperatorCall] | None, returned: Any, readers: list[reads.Reader]
    ) -> None:
        """Check what a call has returned. `rows` is from `before_op`, and `readers` share the read of the device."""
        try:
            with torch._C.DisableTorchFunction():
                if rows is None and type(returned) is Tensor:  # As for nearly all operators.
                    if self._look_up_inputs(call):
                        self._check(call, returned, 0, readers)
                else:
                    self._check_several_results(self._rows_of(call) if rows is None else rows, returned, readers)
                if readers:
                    reads.run_together(readers, self._state.check_failed)
        except Exception as error:
            self._state.check_failed(error)

    def after_a_subclass(self, call: OperatorCall, returned: Tensor) -> None:
        """A subclass keeps its values in plain tensors among its attributes, so those stand for it."""
        inner = [value for each in call.inputs for value in getattr(each, "__dict__", {}).values()]
        call.inputs, call.has_a_subclass = list(filter(is_plain, [*call.inputs, *inner])), True
        notes = is_plain(returned) and self._state.notes.notes_for(returned)
        if (
            notes
            and self._look_up_inputs(call)
            and (reader := self._nonfinite.after_op(call, Result(returned, notes, 0)))
        ):
            reads.run_together([reader], self._state.check_failed)

    def is_an_ordinary_gradient(self, operator: Operator, returned: Any) -> bool:
        """Whether this is the commonest case in backward, a result that only has to be free of NaN."""
        if type(returned) is not Tensor or not is_in_backward() or self._causes.has_any:
            return False
        if returned.dtype not in _GRADIENT_DTYPES or has_torch_function_unary(returned):
            return False
        is_dense = returned.layout is torch.strided and not (returned.is_nested or returned.is_meta)
        return is_dense and not operator.makes_unwritten_memory

    def check_a_gradient(
        self, operator: Operator, args: Any, kwargs: Any, gradient: Tensor, readers: list[reads.Reader]
    ) -> None:
        """Do that one check, and all the others only if it fails."""
        if self._nonfinite.applies_to(operator, gradient.dtype):
            with contextlib.suppress(RuntimeError):  # Then the usual way meets the error, and records it.
                if not readers and math.isfinite(gradient.sum().item()):  # This is most of a training step's checks.
                    return
            readers.append(self._look_for_nan(operator, args, kwargs, gradient))
        if readers:
            with torch._C.DisableTorchFunction():
                reads.run_together(readers, self._state.check_failed)

    def _look_for_nan(self, operator: Operator, args: Any, kwargs: Any, gradient: Tensor) -> reads.Reader:
        [total] = yield [gradient.sum()]
        if total != total or (self._state.shadows and math.isinf(total)):
            self.after_op(OperatorCall(operator, args, kwargs), None, gradient, [])

    def origins_of(self, error: BaseException) -> Sequence[Symptom]:
        match = lines.match_for(error)
        return self.origins.for_an_error(match.error, match.operands) if match else ()

    def write_undecided(self, recorder: Recorder) -> None:
        """Write what is still open to a recorder that ends. For any other, it stays open."""
        for source in self._causes, *self._checks:
            for symptom, when in source.undecided():
                self._state.report(symptom, when, recorder)

    def _look_up_inputs(self, call: OperatorCall) -> bool:
        """Fill in the call's notes, tags and direction. False if its values cannot be read."""
        state, inputs = self._state, call.inputs
        if call.operator.makes_unwritten_memory:  # Its operand gives no values, and may be on the meta device.
            inputs = call.inputs = []
        call.notes = list(map(state.notes.notes_for, inputs))
        for notes in call.notes:
            if notes is None:
                return False
            if notes.tag is not None:
                call.tags = [each and each.tag for each in call.notes]
        call.is_backward = is_in_backward()
        # The forward of an autograd.Function has a node too, although gradients are off.
        if torch.is_grad_enabled() or (not call.is_backward and any(each.requires_grad for each in inputs)):
            state.forward_locations.remember(call)
        return True

    def _check(self, call: OperatorCall, tensor: Tensor, position: int, readers: list[reads.Reader]) -> None:
        operator, notes = call.operator, self._state.notes.notes_for(tensor)
        if notes is None:
            return
        if operator.makes_unwritten_memory:
            notes.tag = UNWRITTEN
        elif notes.tag is not None and (not operator.is_in_place or notes.tag is UNWRITTEN or is_whole(tensor)):
            notes.tag = None
        result, kind = Result(tensor, notes, position), (operator, tensor.dtype, call.is_backward, bool(call.tags))
        for check in self._applicable.get(kind) or self._checks_for(*kind):
            try:
                if reader := check.after_op(call, result):
                    readers.append(reader)
            except Exception as error:
                self._state.check_failed(error)

    def _checks_for(self, operator: Operator, dtype: torch.dtype, is_backward: bool, has_tags: bool) -> list[Check]:
        if (kind := (operator, dtype, is_backward, has_tags)) not in self._applicable:
            self._applicable[kind] = [
                check
                for check in self._checks
                if check.applies_in_backward or not is_backward
                if check.applies_to(operator, dtype) or (has_tags and check.follows_tags)
            ]
        return self._applicable[kind]

    def _rows_of(self, call: OperatorCall) -> Sequence[OperatorCall]:
        rows = call.rows() if call.operator.is_for_lists else [call]
        return rows if all(map(self._look_up_inputs, rows)) else []

    def _prepare_for_writes(self, call: OperatorCall) -> Sequence[OperatorCall]:
        rows = self._rows_of(call)
        for row in rows if call.operator.is_in_place else ():
            for check in self._checks_for(call.operator, row.inputs[0].dtype, row.is_backward, has_tags=False):
                self._state.safely(check.before_op, row)
        return list(map(_with_copies_of_out, rows)) if "out" in call.kwargs else rows

    def _check_several_results(self, rows: Sequence[OperatorCall], returned: Any, readers: list[reads.Reader]) -> None:
        for index, row in enumerate(rows):
            if type(returned) is float:
                self._nonfinite.after_a_read(row, returned)
            for position, tensor in enumerate(_results_of(row, returned, index)):
                if isinstance(tensor, Tensor):
                    self._check(row, tensor, position, readers)


def _results_of(call: OperatorCall, returned: Any, row: int) -> Sequence[Any]:
    """Beside its result, a forward may return statistics and work space, which can hold anything."""
    if call.operator.is_in_place:
        return call.inputs[:1]
    if not isinstance(returned, (tuple, list)):
        return (returned,)
    if call.operator.is_for_lists:
        return returned[row : row + 1]
    return returned if "backward" in call.operator.name else returned[:1]


def _with_copies_of_out(call: OperatorCall) -> OperatorCall:
    """Keep the half-precision operands that `out` is about to overwrite, so that the call can be run again."""
    out = call.kwargs["out"]
    if not isinstance(out, Tensor) or out.element_size() > 2:
        return call
    kept = copy.copy(call)
    kept.args = [each.clone() if each is out else each for each in call.args]
    return kept
