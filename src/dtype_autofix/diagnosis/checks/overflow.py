"""Decides whether an inf or a NaN is an overflow, by running its operator again in float32."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from dtype_autofix.diagnosis import operators
from dtype_autofix.diagnosis.checks.base import Result
from dtype_autofix.diagnosis.checks.causes import Cause, PendingCauses
from dtype_autofix.diagnosis.operators import OperatorCall
from dtype_autofix.numerics import casting
from dtype_autofix.recording.findings import Overflow, UnmeasuredOverflow
from dtype_autofix.recording.records import Location

FLOAT16_LIMIT = torch.finfo(torch.float16).max
_TO_FLOAT32 = dict.fromkeys(casting.HALVES, torch.float32)
_EXPONENTIALS = ("exp", "exp2", "expm1", "cosh", "sinh")
_ABSORBING = ("tanh", "sigmoid", "erf", "where", "masked_fill", "tril", "triu")
_ABSORBING_AN_EXPONENTIAL = ("clamp", "clamp_max", "minimum", "reciprocal")
_LOWEST_SCORE = -9000
"""Masks hold -1e4 or less."""


def result_in_float32(call: OperatorCall, result: Result) -> Tensor | None:
    """None for a result that is not in half precision, or whose operator cannot be run again."""
    is_overwritten = call.operator.is_in_place and call.overwritten is None and call.operator.name != "copy"
    if result.tensor.dtype not in casting.HALVES or is_overwritten:
        return None
    results = call.run_in_wider_dtypes(_TO_FLOAT32) or ()
    return results[result.position] if result.position < len(results) else None


def cause_of(
    call: OperatorCall,
    output: Tensor,
    wide: Tensor,
    facts: tuple[Location, str, str],
    pending: PendingCauses,
    has_finite_operands: bool,
) -> Cause | None:
    """The overflow, if `wide` is finite where the output is not. It is reported at once, unless it may be harmless."""
    lost = wide[wide.isfinite() & ~output.isfinite()] if wide.shape == output.shape else wide.new_empty(0)
    if not lost.numel():
        return None
    is_beyond_float32 = has_finite_operands and bool(wide.isposinf().any())
    symptom = Overflow(*facts, torch.finfo(output.dtype).max, lost.abs().max().item(), is_beyond_float32)
    if symptom.largest > symptom.limit:
        if _only_hides_scores(call, lost, output):  # That is reported only if a NaN follows from it.
            return Cause(pending, symptom)
        if symptom.operator in ("pow", *_EXPONENTIALS) and not symptom.location.is_backward:
            return _PowerOverflow(pending, symptom)
    return _reported_unless_in_backward(pending, symptom)


def cause_without_a_rerun(
    call: OperatorCall, output: Tensor, facts: tuple[Location, str, str], pending: PendingCauses
) -> Cause | None:
    """For finite operands. In float16, an inf from those is an overflow, also where it cannot be measured."""
    if output.dtype is not torch.float16 or not output.isinf().any():
        return None
    if any(math.isinf(each) for each in call.by_name().values() if type(each) is float):
        return None
    return _reported_unless_in_backward(pending, UnmeasuredOverflow(*facts, FLOAT16_LIMIT, call.operator.is_atens))


def _reported_unless_in_backward(pending: PendingCauses, symptom: Overflow | UnmeasuredOverflow) -> Cause:
    if symptom.location.is_backward:
        return GradientOverflow(pending, symptom)
    (cause := Cause(pending, symptom)).report()
    return cause


class GradientOverflow(Cause):
    """It is harmless if backward itself discards it, as that of ReLU does for a negative input."""

    def has_reached(self, call: OperatorCall, address: int, is_harmful: bool) -> None:
        super().has_reached(call, address, is_harmful=True)
        if not call.is_backward:
            self.report()

    def has_vanished_in(self, call: OperatorCall) -> None:
        name = call.operator.name
        if call.is_backward and (name in operators.MOVING or name.endswith("backward")):
            super().has_vanished_in(call)
        else:
            self.report()


class _PowerOverflow(Cause):
    """A power or an exponential that has overflowed. That is harmless where inf gives the right result, as in tanh."""

    def has_reached(self, call: OperatorCall, address: int, is_harmful: bool) -> None:
        self.wait()

    def has_vanished_in(self, call: OperatorCall) -> None:
        name, is_an_exponential = call.operator.name, self.symptom.operator in _EXPONENTIALS
        if name in _ABSORBING or (is_an_exponential and name in _ABSORBING_AN_EXPONENTIAL):
            self.stop_waiting()
        else:
            self.report()


def _only_hides_scores(call: OperatorCall, lost: Tensor, output: Tensor) -> bool:
    """Whether the values that overflowed are those of an attention mask."""
    if 1 < lost.numel() < output.numel() and lost[0] < 0 and (lost == lost[0]).all():
        return True
    if call.operator.name in operators.CASTS:
        return bool(((lost <= -1e6) | (lost >= 1e30)).all())
    if any(abs(constant) >= FLOAT16_LIMIT for constant in call.constants()):
        return bool((lost == lost[0]).all())  # As in (1 - mask) * -1e9.
    inputs = call.inputs if call.overwritten is None else [call.overwritten, *call.inputs[1:]]
    return bool((lost < 0).all()) and any(_holds_a_mask(each) for each in inputs if each.is_floating_point())


def _holds_a_mask(tensor: Tensor) -> bool:
    """Whether it has the dtype's minimum, or one very low value in several places."""
    low = tensor[(tensor <= _LOWEST_SCORE) & tensor.isfinite()]
    return bool(low.numel()) and bool(low.min() <= -65000 or (low == low.min()).sum() > 1)
