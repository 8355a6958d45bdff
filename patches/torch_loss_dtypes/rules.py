"""The dtypes that each loss's operands should have."""

from __future__ import annotations

import inspect
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from dtype_autofix.tensors import casting, probing, tracing

OPERANDS = ("input", "target", "weight", "pos_weight")
CLASS_IDS = ("cross_entropy", "nll_loss", "multi_margin_loss")
_BINARY = ("binary_cross_entropy", "binary_cross_entropy_with_logits", "multilabel_soft_margin_loss")
_REAL = ("mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss", "kl_div", "soft_margin_loss")
LOSSES = (*CLASS_IDS, *_BINARY, *_REAL)

_NOT_BINARY = "the targets are not all 0 or 1. Class numbers belong in cross_entropy."
_NOT_ONE_HOT = "the integer targets are neither class ids nor one-hot rows."


class _Operand(NamedTuple):
    name: str
    dtype: torch.dtype
    dimensions: int
    requires_grad: bool


@probing.probe
def plan(device: torch.device, loss: str, *description: Any) -> tuple[Any, ...]:
    """Empty if there is no fault or no repair. Otherwise, whether the forward result stays as it is, then the dtypes.

    The description is flat, four values to an operand, so that dynamo can pass it.
    """
    given = [_Operand(*description[start : start + 4]) for start in range(0, len(description), 4)]
    # Unwrapped, or the patch would mend the experiment.
    function = inspect.unwrap(getattr(F, loss))

    def forward(operands: list[_Operand]) -> Tensor:
        ones = {
            name: torch.ones((2,) * dimensions, dtype=dtype, device=device, requires_grad=requires_grad)
            for name, dtype, dimensions, requires_grad in operands
        }
        return function(**ones, reduction="sum")

    def step(operands: list[_Operand]) -> None:
        if (result := forward(operands)).requires_grad:
            result.backward()

    if not probing.runs(step, given):
        for candidate in _candidates(loss, given):
            if probing.runs(step, candidate):
                narrows = any(casting.loses_precision(old.dtype, new.dtype) for old, new in zip(given, candidate))
                runs_today = not narrows and probing.runs(forward, given)
                same_forward = runs_today and forward(given).dtype is forward(candidate).dtype
                return (same_forward, *(operand.dtype for operand in candidate))
    return ()


def _candidates(loss: str, given: list[_Operand]) -> list[list[_Operand]]:
    """First the integers alone, as a person would, and then every float as well."""
    input, target = given[:2]
    real = torch.float64 if input.dtype is torch.float64 else torch.float32
    has_class_ids = loss in CLASS_IDS and target.dimensions < input.dimensions

    def mended(operand: _Operand, floats_too: bool) -> _Operand:
        is_integer = operand.dtype in (*casting.INTEGERS, torch.bool)
        if operand is target and has_class_ids:
            return operand._replace(dtype=torch.int64) if is_integer else operand
        return (
            operand._replace(dtype=real) if is_integer or (floats_too and operand.dtype in casting.FLOATS) else operand
        )

    integers_alone, floats_too = ([mended(operand, both) for operand in given] for both in (False, True))
    # With one float dtype throughout, the fault is a missing kernel, and that is explained but not repaired.
    is_mixed = len({operand.dtype for operand in integers_alone if operand.dtype in casting.FLOATS}) > 1
    return [integers_alone, floats_too] if is_mixed else [integers_alone]


def checked_target(loss: str, input: Tensor, target: Tensor) -> tuple[Tensor | None, str]:
    """The target, or None where its integers have no single reading, and what would be wrong with them."""
    if not target.is_floating_point() and loss in _BINARY:
        return casting.if_zeros_and_ones(target, _NOT_BINARY), _NOT_BINARY
    if not target.is_floating_point() and loss in CLASS_IDS and target.dim() >= input.dim():
        if target.shape != input.shape:
            return None, _NOT_ONE_HOT
        is_one_hot = (target.sum(min(1, target.dim() - 1)) == 1).all() & (target >= 0).all()
        return tracing.provided(is_one_hot, target, _NOT_ONE_HOT), _NOT_ONE_HOT
    return target, ""
