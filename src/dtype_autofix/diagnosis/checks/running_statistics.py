"""Finds a batch norm whose running variance overflows. Its own result is right, but it gives zeros in eval mode."""

from __future__ import annotations

import torch

from dtype_autofix.diagnosis.checks.base import Check, Result
from dtype_autofix.diagnosis.checks.overflow import FLOAT16_LIMIT
from dtype_autofix.diagnosis.operators import Operator, OperatorCall
from dtype_autofix.diagnosis.reads import Reader
from dtype_autofix.recording.findings import RunningVarianceOverflow


class RunningVarianceCheck(Check):
    def applies_to(self, operator: Operator, dtype: torch.dtype) -> bool:
        return dtype is torch.float16 and operator.name.endswith("batch_norm") and "running_var" in operator.parameters

    def after_op(self, call: OperatorCall, result: Result) -> Reader:
        arguments, input = call.by_name(), call.inputs[0]
        if arguments.get("training") is not True or arguments["running_var"] is None:
            return
        [has_overflowed] = yield [arguments["running_var"].isinf().any()]
        if has_overflowed and input.isfinite().all():
            variance = input.transpose(0, 1).flatten(1).float().var(1).max().item()
            if variance > FLOAT16_LIMIT:
                self.state.report(RunningVarianceOverflow(*self.facts_of(call, result), FLOAT16_LIMIT, variance))
