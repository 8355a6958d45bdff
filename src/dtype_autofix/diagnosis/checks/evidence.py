"""Decides whether a NaN is the dtype's fault.

Running its operator again in float32 shows nothing, since the operands are rounded already. Only shadows can tell.
"""

from __future__ import annotations

import math

from torch import Tensor

from dtype_autofix.core.events import dtype_name
from dtype_autofix.diagnosis.checks.base import Result
from dtype_autofix.diagnosis.notes import Doubt
from dtype_autofix.diagnosis.operators import OperatorCall
from dtype_autofix.diagnosis.state import SharedState
from dtype_autofix.numerics import casting
from dtype_autofix.recording.findings import Blame, Evidence

_FAR_FROM_FLOAT32S_LIMIT = 1e38
"""A mask of bfloat16's minimum becomes -inf a little sooner than its shadow does."""


def half_dtype_in(state: SharedState) -> str:
    """The name of a dtype whose rounding may have reached any tensor by now, also through NumPy or Python's numbers."""
    if state.notes.half_dtype:
        return dtype_name(state.notes.half_dtype)
    return "half precision in the code that was not watched" if state.has_missed_operators else ""


def for_a_nan(state: SharedState, call: OperatorCall, result: Result) -> tuple[Evidence, str, Blame | None]:
    tensor, shadows = result.tensor, state.shadows
    half_dtype = dtype_name(tensor.dtype) if tensor.dtype in casting.HALVES else half_dtype_in(state)
    if not half_dtype:
        return Evidence.NO_HALF_PRECISION, "", None
    if shadows is None:
        return Evidence.NO_SHADOWS, half_dtype, None
    if blame := blame_if_finite_in_float32(state, tensor, tensor.isnan()):
        return Evidence.FINITE_SHADOW, blame.dtype, blame
    numbers = [each for each in call.args if type(each) is float]
    has_a_rounded_number = shadows.have_let_values_out and any(not each or math.isinf(each) for each in numbers)
    is_certain = result.notes.doubt is Doubt.NONE and not has_a_rounded_number
    return Evidence.NAN_SHADOW if is_certain else Evidence.DOUBTFUL_SHADOW, half_dtype, None


def blame_if_finite_in_float32(state: SharedState, tensor: Tensor, places: Tensor) -> Blame | None:
    """What has rounded the operands of the running operator, if its result's shadow is finite at one of some places."""
    shadow = state.shadows.shadow_for(tensor) if state.shadows else None
    if shadow and shadow.history and (places & (shadow.view_for(tensor).abs() < _FAR_FROM_FLOAT32S_LIMIT)).any():
        return shadow.history.blame_for_a_nan()
    return None
