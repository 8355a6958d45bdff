"""Knows a result whose true value is 0, such as the mean of centred scores. Its relative drift has no meaning."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from dtype_autofix.diagnose.precision import drift, replay, twins
from dtype_autofix.diagnose.precision.operands import Operands

_NUDGE = 2.0**-20
"""About the error that a float32 value has gathered."""


def is_only_rounding(operands: Operands, result: Any, position: int, twin: twins.Twin) -> bool:
    """Whether the shadow moves by its own size when an operand moves by float32's rounding.

    That takes another run of the operator, so it is asked only where the drift has just leapt past its limit.
    """
    drifts = [(past.drift.share, each) for each in operands.row_for(position) if (past := operands.history_of(each))]
    if not drifts or operands.written or twin.history.is_zero:
        return False
    drift_before, nudged = max(drifts, key=lambda pair: pair[0])
    if twin.history.drift.share <= max(drift.LIMIT_FOR_VALUES, 2 * drift_before):
        return False

    def shadow_of(tensor: Tensor) -> Tensor:
        shadow = operands.shadow_of(tensor)
        return shadow + shadow.abs() * _NUDGE if tensor is nudged else shadow

    if (moved := replay.run(operands, result, shadow_of)) is None:
        return False
    pair = moved[position], twin.shadow_of(replay.listed(result)[position])
    return drift.of_all(*(drift.sample_of(twins.as_real(each)) for each in pair)).share >= 1
