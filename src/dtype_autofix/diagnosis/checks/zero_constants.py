"""Finds an epsilon or a bound that is 0 in float16, and so has left a 0 that it was meant to prevent."""

from __future__ import annotations

import torch
from torch import Tensor

from dtype_autofix.diagnosis.checks.base import Check, Result
from dtype_autofix.diagnosis.checks.causes import Cause, PendingCauses, Trail
from dtype_autofix.diagnosis.operators import Operator, OperatorCall
from dtype_autofix.diagnosis.reads import Reader
from dtype_autofix.diagnosis.state import SharedState
from dtype_autofix.numerics import casting
from dtype_autofix.recording.findings import ZeroConstant

_TAKE_A_CONSTANT = "add clamp clamp_min maximum masked_fill where fill full full_like new_full scalar_tensor to_copy"


class ZeroConstantCheck(Check):
    applies_in_backward = True

    def __init__(self, state: SharedState, pending: PendingCauses) -> None:
        super().__init__(state)
        self._pending = pending

    def applies_to(self, operator: Operator, dtype: torch.dtype) -> bool:
        return dtype is torch.float16 and operator.name in _TAKE_A_CONSTANT.split()

    def after_op(self, call: OperatorCall, result: Result) -> Reader:
        tensors = [each for each in call.constants() if isinstance(each, Tensor)]
        numbers = [each for each in call.args if type(each) is float and _is_zero_in_float16(each)]
        if not (tensors or numbers):
            return
        has_no_zero, *values = yield [result.tensor.all(), *tensors]
        tag = result.notes.tag
        if not has_no_zero and not (type(tag) is Trail and not tag.steps_as_zeros):
            for value in filter(_is_zero_in_float16, [*values, *numbers]):
                # The finding waits for a NaN or an inf to follow from the zeros.
                result.notes.tag = Trail((Cause(self._pending, ZeroConstant(*self.facts_of(call, result), value)),), 1)


def _is_zero_in_float16(value: float) -> bool:
    return 0 < abs(value) <= casting.LARGEST_THAT_IS_ZERO_IN_FLOAT16
