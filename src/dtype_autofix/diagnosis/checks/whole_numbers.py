"""Finds the cast that rounds positions or ids."""

from __future__ import annotations

import torch
from torch import Tensor

from dtype_autofix.diagnosis import operators
from dtype_autofix.diagnosis.checks.base import Check, Result
from dtype_autofix.diagnosis.notes import UNWRITTEN
from dtype_autofix.diagnosis.operators import Operator, OperatorCall
from dtype_autofix.diagnosis.reads import Reader
from dtype_autofix.numerics import casting
from dtype_autofix.recording.findings import WholeNumbersRounded
from dtype_autofix.recording.samples import sample_of

_COUNT = object()
"""The tag of a count, which is a quantity like any other and may be rounded."""
_COUNTING = ("sum", "count_nonzero", "bincount", "histc")
_RANGES = ("arange", "linspace")
_PROMOTING = ("add", "sub", "mul", "div")
_KEEP_A_COUNT = (*_PROMOTING, "to_copy", "clamp", "clamp_min", "stack")
_EXACT_UP_TO = {torch.bfloat16: 2**8, torch.float16: 2**11, torch.float32: 2**24}
_LARGEST_WITH_A_FRACTION = 2**23
"""Any larger float32 is a whole number, so that tells nothing about it."""
_SAMPLE_SIZE = 8


class WholeNumberCheck(Check):
    follows_tags = True

    def applies_to(self, operator: Operator, dtype: torch.dtype) -> bool:
        return operator.name in _COUNTING or _may_round(operator.name, dtype)

    def after_op(self, call: OperatorCall, result: Result) -> Reader | None:
        name, dtype = call.operator.name, result.tensor.dtype
        if name in _COUNTING or (call.tags and call.tags[0] is _COUNT and name in _KEEP_A_COUNT):
            result.notes.tag = _COUNT
        elif _may_round(name, dtype) and (source := _rounded_operand(call, dtype)) is not None:
            return self._check(call, result, source)
        return None

    def _check(self, call: OperatorCall, result: Result, source: Tensor) -> Reader:
        dtype, limit = result.tensor.dtype, _EXACT_UP_TO[result.tensor.dtype]
        if source.is_floating_point():  # A few values settle this for most activations.
            [values] = yield [sample_of(source, _SAMPLE_SIZE)]
            is_suspect = all(map(float.is_integer, values))
        else:
            [is_suspect] = yield [(source := source.long()).abs().max() > limit]
        counts = _distinct_before_and_after(call.operator.name, source, dtype) if is_suspect else None
        if counts and not self.state.locator.is_in_a_repair():
            self.state.report(WholeNumbersRounded(*self.facts_of(call, result), limit, source.max().item(), *counts))


def _may_round(name: str, dtype: torch.dtype) -> bool:
    if name in operators.CASTS:
        return dtype in _EXACT_UP_TO
    return dtype in casting.HALVES and (name in _PROMOTING or name in _RANGES)


def _rounded_operand(call: OperatorCall, dtype: torch.dtype) -> Tensor | None:
    """The operand, if any, that may hold whole numbers and that the call converts to a narrower dtype."""
    name = call.operator.name
    if name in _RANGES:
        numbers = call.operator.function(*call.args, dtype=torch.float64)
        return numbers if numbers.numel() > 1 else None
    for position in reversed(range(len(call.inputs))):
        source = call.inputs[position]
        if source.dtype is dtype or source.requires_grad or source.numel() < 2:
            continue
        if call.tags and call.tags[position] in (_COUNT, UNWRITTEN):
            continue
        if source.dtype in casting.IDS and torch.iinfo(source.dtype).max > _EXACT_UP_TO[dtype]:
            return source
        is_a_cast_of_floats = name in operators.CASTS and dtype in casting.HALVES and source.is_floating_point()
        if is_a_cast_of_floats and casting.loses_precision(source.dtype, dtype):
            return source
    return None


def _distinct_before_and_after(name: str, numbers: Tensor, dtype: torch.dtype) -> tuple[int, int] | None:
    """Count the distinct values, if they are positions or ids that `dtype` rounds."""
    is_float, lowest, highest = numbers.is_floating_point(), numbers.min().item(), numbers.max().item()
    if not max(highest, -lowest) > _EXACT_UP_TO[dtype] or highest > torch.finfo(dtype).max:
        return None
    if is_float and not (highest < _LARGEST_WITH_A_FRACTION and numbers.equal(numbers.round())):
        return None
    if numbers.to(dtype).to(numbers.dtype).equal(numbers):
        return None
    distinct = numbers.unique()
    # Masks have two values. Signed numbers with gaps between them, such as samples of sound, are quantities.
    if (is_float and len(distinct) < 3) or (lowest < 0 and len(distinct) <= highest - lowest):
        return None
    left = len(distinct.to(dtype).float().unique())
    if left == len(distinct) and (name in _PROMOTING or is_float):  # Such as lengths and sizes.
        return None
    return len(distinct), left
