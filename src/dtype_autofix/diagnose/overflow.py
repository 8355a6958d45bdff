"""Decides whether an inf or a NaN is the dtype's fault, by redoing the operator in float32."""

from __future__ import annotations

import torch
from torch import Tensor

from dtype_autofix.core.events import dtype_name
from dtype_autofix.diagnose import operators, places
from dtype_autofix.diagnose.causes import Cause
from dtype_autofix.diagnose.findings import Finding
from dtype_autofix.diagnose.operators import Step
from dtype_autofix.numerics import casting

LIMIT = torch.finfo(torch.float16).max
_GROWING = ("exp", "exp2", "expm1", "pow", "cosh", "sinh")
_ABSORBING = ("tanh", "sigmoid", "erf", "where", "masked_fill", "tril", "triu")
_ABSORBING_AN_EXPONENTIAL = ("clamp", "clamp_max", "minimum", "reciprocal")
_LOWEST_SCORE = -9000
"""Masks hold -1e4 or less."""


def by_hand(dtype: torch.dtype) -> str:
    widen = "compute this in float32: call .float() on its operands, outside autocast."
    return f"use bfloat16, or {widen}" if dtype is torch.float16 else widen


def in_float32(step: Step, output: Tensor) -> Tensor | None:
    is_overwritten = step.operator.is_in_place and step.before is None and step.operator.name != "copy"
    if output.dtype not in casting.HALVES or is_overwritten:
        return None
    results = step.redo(casting.HALVES, torch.float32)
    results = results if isinstance(results, (tuple, list)) else [results]
    return results[step.output_index] if step.output_index < len(results) else None


def cause_of(step: Step, output: Tensor, wide: Tensor) -> Cause | None:
    """A value that only hides a score may overflow without harm. That is told only if a NaN follows from it."""
    lost = wide[wide.isfinite() & ~output.isfinite()] if wide.shape == output.shape else wide.new_empty(0)
    if not lost.numel():
        return None
    name, dtype, limit = step.operator.name, dtype_name(output.dtype), torch.finfo(output.dtype).max
    size, what = lost.abs().max().item(), "a cast" if name in operators.CASTS else name
    if size > limit:
        message, sizes = f"{what} overflowed {dtype}, whose limit is {limit:g}.", f"It reached {size:.6g}."
    else:
        message = f"a value inside {what} overflowed {dtype}, whose limit is {limit:g}, or was rounded to 0."
        sizes = f"In float32 the result is finite, and reaches {size:.6g}."
    finding = Finding("overflow", name, output.dtype, message, by_hand(output.dtype), sizes)
    if size > limit and _hides_scores(step, lost, output):
        return Cause(finding)
    if size > limit and name in _GROWING and not places.in_backward():
        return Growth(finding)
    (cause := Cause(finding)).tell()
    return cause


class Growth(Cause):
    """A power or an exponential that has overflowed. That is harmless where inf gives the right result, as in tanh."""

    def __init__(self, finding: Finding) -> None:
        super().__init__(finding)
        self._absorbing = _ABSORBING + (_ABSORBING_AN_EXPONENTIAL if finding.operator != "pow" else ())

    def has_reached(self, is_nan: bool, is_a_scalar: bool) -> None:
        self.wait()

    def has_vanished_in(self, operator: str) -> None:
        super().has_vanished_in(operator) if operator in self._absorbing else self.tell()


def _hides_scores(step: Step, lost: Tensor, output: Tensor) -> bool:
    if 1 < lost.numel() < output.numel() and lost[0] < 0 and (lost == lost[0]).all():
        return True
    if step.operator.name in operators.CASTS:
        return bool(((lost <= -1e6) | (lost >= 1e30)).all())
    if any(abs(constant) >= LIMIT for constant in step.constants()):
        return bool((lost == lost[0]).all())  # As in (1 - mask) * -1e9.
    inputs = step.inputs if step.before is None else [step.before, *step.inputs[1:]]
    return bool((lost < 0).all()) and any(_holds_a_mask(each) for each in inputs if each.is_floating_point())


def _holds_a_mask(tensor: Tensor) -> bool:
    """It has the dtype's minimum, or one very low value in several places."""
    low = tensor[(tensor <= _LOWEST_SCORE) & tensor.isfinite()]
    return bool(low.numel()) and bool(low.min() <= -65000 or (low == low.min()).sum() > 1)
