"""Finds an epsilon or a bound that is 0 in float16, and so has left a 0 that it was meant to prevent."""

from __future__ import annotations

import torch
from torch import Tensor

from dtype_autofix.diagnose.causes import Cause
from dtype_autofix.diagnose.findings import Finding
from dtype_autofix.diagnose.operators import Step
from dtype_autofix.numerics import casting

_TAKE_A_CONSTANT = frozenset(
    "add clamp clamp_min maximum masked_fill where fill full full_like new_full scalar_tensor to_copy".split()  # noqa: SIM905
)
_BY_HAND = "compute this in float32, or use an epsilon that float16 holds, such as 1e-4."


def cause_of(step: Step, output: Tensor) -> Cause | None:
    if output.dtype is not torch.float16 or step.operator.name not in _TAKE_A_CONSTANT:
        return None
    for value in step.constants():
        if 0 < abs(value) <= casting.LARGEST_THAT_IS_ZERO_IN_FLOAT16 and not output.all():
            message = f"the constant of {step.operator.name} is 0 in float16, and a NaN or an inf followed from that."
            return Cause(
                Finding("zero_constant", step.operator.name, output.dtype, message, _BY_HAND, f"It is {value:g}.")
            )
    return None
