"""Finds a batch norm whose running variance overflows. Its own result is right, but it gives zeros in eval mode."""

from __future__ import annotations

import torch
from torch import Tensor

from dtype_autofix.diagnose import findings, overflow, places
from dtype_autofix.diagnose.operators import Step

_BY_HAND = "keep this layer in float32, and use autocast in place of .half()."


def look(step: Step, output: Tensor) -> None:
    if output.dtype is not torch.float16 or not step.operator.name.endswith("batch_norm") or len(step.args) < 6:
        return
    input, _, _, _, variance, is_training = step.args[:6]
    if is_training is True and variance is not None and variance.isinf().any() and input.isfinite().all():
        size = input.transpose(0, 1).flatten(1).float().var(1).max().item()
        if size > overflow.LIMIT:
            message = f"the running variance overflowed float16, whose limit is {overflow.LIMIT:g}."
            sizes = f"This batch's variance reaches {size:.6g}."
            finding = findings.Finding("overflow", step.operator.name, output.dtype, message, _BY_HAND, sizes)
            findings.tell(finding, places.here())
