"""Decides whether the inf or NaN in a result is new, and of which kind its cause is."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch import Tensor

from dtype_autofix.diagnosis.checks import evidence, overflow
from dtype_autofix.diagnosis.checks.base import Result
from dtype_autofix.diagnosis.checks.causes import Cause, PendingCauses, Trail
from dtype_autofix.diagnosis.checks.scalers import LossScalers
from dtype_autofix.diagnosis.notes import UNWRITTEN
from dtype_autofix.diagnosis.operators import OperatorCall
from dtype_autofix.diagnosis.state import SharedState
from dtype_autofix.numerics import casting
from dtype_autofix.recording.findings import Gap, InfFromRounding, NotANumber, Unwatched
from dtype_autofix.recording.records import Location

_Facts = tuple[Location, str, str]


class NewCauses:
    def __init__(
        self, state: SharedState, pending: PendingCauses, facts_of: Callable[[OperatorCall, Result], _Facts]
    ) -> None:
        self._state, self._pending, self._facts_of = state, pending, facts_of
        self._scalers = LossScalers(state.session)

    def of(self, call: OperatorCall, result: Result, trail: Trail | None, has_nan: bool) -> Cause | None:
        """None where the operands explain the result."""
        if _explains(trail) or any(each != each for each in call.args if type(each) is float):
            return None
        if call.sum_before is not None and not math.isfinite(call.sum_before.item()):
            return None
        peaks, may_overflow = peaks_of_inputs(call), has_nan or result.tensor.dtype is torch.float16
        has_nan_operands, has_finite_operands = any(map(math.isnan, peaks)), all(map(math.isfinite, peaks))
        if (has_nan_operands and trail) or not (has_finite_operands or may_overflow):
            return None
        facts = self._facts_of(call, result)
        if self._state.locator.is_in_a_repair() or self._scalers.is_expected_overflow(
            not has_finite_operands, facts[0]
        ):
            return Cause(self._pending, None)
        if has_nan_operands or (not has_finite_operands and _reads_what_a_kernel_wrote(call)):
            return Cause(self._pending, Unwatched(Gap.SOURCE_OF_A_NAN, str(facts[0].site)))
        if may_overflow and (cause := self._overflow(call, result, facts, has_finite_operands)):
            return cause
        if has_nan:
            return self._nan(call, result, facts, trail)
        return self._inf_from_rounding(result.tensor, facts) if has_finite_operands and not trail else None

    def _overflow(self, call: OperatorCall, result: Result, facts: _Facts, has_finite_operands: bool) -> Cause | None:
        if (wide := overflow.result_in_float32(call, result)) is not None:
            return overflow.cause_of(call, result.tensor, wide, facts, self._pending, has_finite_operands)
        return (
            overflow.cause_without_a_rerun(call, result.tensor, facts, self._pending) if has_finite_operands else None
        )

    def _nan(self, call: OperatorCall, result: Result, facts: _Facts, trail: Trail | None) -> Cause | None:
        """After an inf that rounding has made, the NaN is the finding, and takes over what is known of that inf."""
        earlier = [each.symptom for each in trail.causes] if trail else []
        if not all(isinstance(each, InfFromRounding) for each in earlier):
            return None
        shown, half_dtype, blame = evidence.for_a_nan(self._state, call, result)
        return Cause(
            self._pending, NotANumber(*facts, shown, half_dtype, earlier[0].blame if blame and earlier else blame)
        )

    def _inf_from_rounding(self, output: Tensor, facts: _Facts) -> Cause | None:
        blame = evidence.blame_if_finite_in_float32(self._state, output, output.isinf())
        return Cause(self._pending, InfFromRounding(*facts, blame)) if blame else None


def peak_of(tensor: Tensor) -> float:
    """The largest magnitude, which is NaN if the tensor has one."""
    return tensor.abs().max().item() if tensor.numel() else 0.0


def peaks_of_inputs(call: OperatorCall) -> list[float]:
    """Of those that go into the result. An attention mask only hides some of them."""
    inputs, left_out = call.inputs, call.tensors_called(["attn_mask", "attn_bias"])
    if call.unread_input() is not None:
        inputs = inputs[1:]
    elif call.operator.is_in_place:
        inputs = inputs[1:] if call.overwritten is None else [call.overwritten, *inputs[1:]]
    peaks = [(peak_of(each), any(each is mask for mask in left_out)) for each in inputs if each.dtype in casting.FLOATS]
    return [peak for peak, is_a_mask in peaks if not (is_a_mask and peak == math.inf)]


def _reads_what_a_kernel_wrote(call: OperatorCall) -> bool:
    """Triton and C++ extensions fill `torch.empty` through its address."""
    unwritten = (tensor for tensor, tag in zip(call.inputs, call.tags) if tag is UNWRITTEN)
    return any(not math.isfinite(peak_of(each)) for each in unwritten if each is not call.unread_input())


def _explains(trail: Trail | None) -> bool:
    """Whether the operands hold an inf or a NaN that is known, so that all that follows is put down to that."""
    if trail is None or trail.steps_as_zeros:
        return False
    return any(each.is_settled or isinstance(each, overflow.GradientOverflow) for each in trail.causes)
