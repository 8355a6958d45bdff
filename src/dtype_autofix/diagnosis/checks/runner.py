"""Shows each operator's results to the checks that apply to it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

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
from dtype_autofix.diagnosis.checks.whole_numbers import WholeNumberCheck
from dtype_autofix.diagnosis.checks.wrapped_integers import WrappedIntegerCheck
from dtype_autofix.diagnosis.checks.zero_constants import ZeroConstantCheck
from dtype_autofix.diagnosis.notes import UNWRITTEN
from dtype_autofix.diagnosis.operators import Operator, OperatorCall
from dtype_autofix.diagnosis.plain_tensors import is_whole
from dtype_autofix.diagnosis.state import SharedState, detection_of
from dtype_autofix.numerics import casting
from dtype_autofix.recording.findings import Gap, Unwatched
from dtype_autofix.recording.sinks import Recorder


class _Applicable(NamedTuple):
    """The checks for one operator and dtype."""

    usually: tuple[Check, ...]
    with_tags: tuple[Check, ...]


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
        self._applicable: dict[tuple[Operator, torch.dtype], _Applicable] = {}

    def before_op(self, call: OperatorCall) -> Sequence[OperatorCall]:
        """Prepare the checks of a call. Returns its rows, which are none if its values cannot be read."""
        try:
            with torch._C.DisableTorchFunction():
                return self._prepare(call)
        except Exception as error:
            self._state.check_failed(error)
            return ()

    def after_op(self, rows: Sequence[OperatorCall], returned: Any, readers: list[reads.Reader]) -> None:
        """Check what a call has returned. `readers` are others that want to share its read of the device."""
        try:
            with torch._C.DisableTorchFunction():
                for index, row in enumerate(rows):
                    self._check(row, returned, index, readers)
                if readers:
                    reads.run_together(readers, self._state.check_failed)
        except Exception as error:
            self._state.check_failed(error)

    def explain(self, error: BaseException) -> None:
        if match := lines.match_for(error):
            self.origins.report_for_error(match.error, match.operands)

    def write_undecided(self, recorder: Recorder) -> None:
        """Write what is still open to a recorder that ends. For any other, it stays open."""
        for source in self._causes, *self._checks:
            for symptom, when in source.undecided():
                if when >= recorder.start_time:
                    recorder.write(detection_of(symptom, when), symptom.key)

    def _prepare(self, call: OperatorCall) -> Sequence[OperatorCall]:
        operator, notes_for = call.operator, self._state.notes.notes_for
        if operator.makes_unwritten_memory:  # Its operand gives no values, and may be on the meta device.
            call = OperatorCall(operator, (), {})
        if call.inputs and self._is_being_captured(call.inputs[0]):
            return ()
        rows = call.rows() if operator.is_for_lists else (call,)
        for row in rows:
            row.notes = list(map(notes_for, row.inputs))
            for notes in row.notes:
                if notes is None:
                    return ()
                if notes.tag is not None:
                    row.tags = [each and each.tag for each in row.notes]
            if operator.is_in_place:
                for check in self._checks_for(operator, row.inputs[0].dtype).usually:
                    check.before_op(row)
        if "out" in call.kwargs:
            return [_with_copies_of_out(row) for row in rows]
        return rows

    def _check(self, call: OperatorCall, returned: Any, row: int, readers: list[reads.Reader]) -> None:
        operator, state = call.operator, self._state
        if call.inputs and (torch.is_grad_enabled() or call.inputs[0].requires_grad):
            state.remember_for_backward(call)
        if type(returned) is float:
            self._nonfinite.after_a_read(call, returned)
        for position, tensor in enumerate(_results_of(call, returned, row)):
            if not isinstance(tensor, Tensor) or (not call.inputs and self._is_being_captured(tensor)):
                continue
            if (notes := state.notes.notes_for(tensor)) is None:
                continue
            if operator.makes_unwritten_memory:
                notes.tag = UNWRITTEN
            elif notes.tag is not None and (not operator.is_in_place or notes.tag is UNWRITTEN or is_whole(tensor)):
                notes.tag = None
            if self._causes.waiting and tensor.dtype in casting.FLOATS:
                self._causes.count_an_operator()
            checks, result = self._checks_for(operator, tensor.dtype), Result(tensor, notes, position)
            for check in checks.with_tags if call.tags else checks.usually:
                if reader := check.after_op(call, result):
                    readers.append(reader)

    def _checks_for(self, operator: Operator, dtype: torch.dtype) -> _Applicable:
        if (found := self._applicable.get((operator, dtype))) is None:
            usually = tuple(check for check in self._checks if check.applies_to(operator, dtype))
            with_tags = tuple(check for check in self._checks if check in usually or check.follows_tags)
            found = self._applicable[operator, dtype] = _Applicable(usually, with_tags)
        return found

    def _is_being_captured(self, tensor: Tensor) -> bool:
        if tensor.is_cuda and torch.cuda.is_current_stream_capturing():
            self._state.write(Unwatched(Gap.CUDA_GRAPHS))
            return True
        return False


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
    if not isinstance(out, Tensor) or out.element_size() > 2 or not any(each is out for each in call.args):
        return call
    kept = OperatorCall(call.operator, [each.clone() if each is out else each for each in call.args], call.kwargs)
    kept.notes, kept.tags = call.notes, call.tags
    return kept
