"""Finds arithmetic on 8-bit and 16-bit integers that wraps around. Shifts and bit operations are meant to."""

from __future__ import annotations

import torch

from dtype_autofix.diagnosis.checks.base import Check, Result
from dtype_autofix.diagnosis.checks.causes import Cause, PendingCauses
from dtype_autofix.diagnosis.operators import Operator, OperatorCall
from dtype_autofix.diagnosis.reads import Reader
from dtype_autofix.diagnosis.state import SharedState
from dtype_autofix.recording.findings import IntegersWrapped
from dtype_autofix.source import stack

_TO_INT64 = dict.fromkeys([torch.uint8, torch.int8, torch.int16], torch.int64)
_ARITHMETIC_NAMES = "add sub rsub mul neg pow sum cumsum dot mm bmm index_add scatter_add"
_ARITHMETIC = frozenset(_ARITHMETIC_NAMES.split())


class WrappedIntegerCheck(Check):
    applies_in_backward = True
    follows_tags = True

    def __init__(self, state: SharedState, pending: PendingCauses) -> None:
        super().__init__(state)
        self._pending = pending

    def applies_to(self, operator: Operator, dtype: torch.dtype) -> bool:
        return dtype in _TO_INT64 and operator.name in _ARITHMETIC

    def before_op(self, call: OperatorCall) -> None:
        call.overwritten = call.inputs[0].clone()

    def after_op(self, call: OperatorCall, result: Result) -> Reader | None:
        for earlier in call.tags:
            if type(earlier) is Cause:
                is_meant = call.operator.name == "where" or result.tensor.dtype is torch.int8
                earlier.stop_waiting() if is_meant else earlier.report()
        return self._check(call, result) if self.applies_to(call.operator, result.tensor.dtype) else None

    def _check(self, call: OperatorCall, result: Result) -> Reader:
        if not (results := call.run_in_wider_dtypes(_TO_INT64)):
            return
        output, exact = result.tensor, results[0]
        [has_wrapped] = yield [(differs := exact != output.long()).any()]
        if not has_wrapped:
            return
        wrapped, limits = exact[differs], torch.iinfo(output.dtype)
        farthest = wrapped[wrapped.abs().argmax()].item()
        cause = Cause(self._pending, IntegersWrapped(*self.facts_of(call, result), limits.min, limits.max, farthest))
        if _may_be_meant(call, output.dtype):
            result.notes.tag = cause
            cause.wait()
        else:
            cause.report()


def _may_be_meant(call: OperatorCall, dtype: torch.dtype) -> bool:
    """As in (packed - 8).to(torch.int8), or where(a > b, a - b, b - a). The next use of the result decides."""
    if call.operator.name != "sub" or dtype is not torch.uint8:
        return False
    return len(call.inputs) == 1 or not call.inputs[1].dim() or "where" in stack.nearest_outside().f_code.co_names
