"""Finds the cast that rounds positions or ids."""

from __future__ import annotations

import torch
from torch import Tensor

from dtype_autofix.core.events import dtype_name
from dtype_autofix.diagnose import batches, findings, operators, places, tags
from dtype_autofix.diagnose.operators import Step
from dtype_autofix.numerics import casting

_COUNT = "a count, which is a quantity like any other and may be rounded"
_COUNTING = ("sum", "count_nonzero", "bincount", "histc")
_RANGES = ("arange", "linspace")
_PROMOTING = ("add", "sub", "mul", "div")
_KEEP_A_COUNT = (*_PROMOTING, "to_copy", "clamp", "clamp_min", "stack")
_EXACT_UP_TO = {torch.bfloat16: 2**8, torch.float16: 2**11, torch.float32: 2**24}
_WHOLE = batches.Check(float.is_integer)
_LARGEST_WITH_A_FRACTION = 2**23
"""Any larger float32 is a whole number, so that tells nothing about it."""


def look(step: Step, output: Tensor) -> None:
    name = step.operator.name
    if name in _COUNTING or (name in _KEEP_A_COUNT and _COUNT in step.tags[:1]):
        tags.put(output, _COUNT)
    elif output.dtype in _EXACT_UP_TO and (numbers := _cast_by(step, output)) is not None:
        _judge(name, numbers, output.dtype)


def _cast_by(step: Step, output: Tensor) -> Tensor | None:
    name, is_half = step.operator.name, output.dtype in casting.HALVES
    if name in _RANGES:
        return step.operator.function(*step.args, dtype=torch.float64) if is_half else None
    if name not in operators.CASTS and not (is_half and name in _PROMOTING):
        return None
    for source, tag in zip(step.inputs[::-1], step.tags[::-1]):
        if source.numel() > 1 and tag is not _COUNT and tag is not tags.UNWRITTEN:
            if source.dtype in casting.IDS and torch.iinfo(source.dtype).max > _EXACT_UP_TO[output.dtype]:
                return source
            if name not in _PROMOTING and is_half and _may_be_whole(source, step, output):
                return source
    return None


def _may_be_whole(source: Tensor, step: Step, output: Tensor) -> bool:
    """One element settles this for weights and activations."""
    if not casting.loses_precision(source.dtype, output.dtype) or places.in_backward():
        return False
    return batches.is_odd(_WHOLE, source[(-1,) * source.dim()].clone(), step, output)


def _judge(name: str, source: Tensor, dtype: torch.dtype) -> None:
    numbers = source if source.is_floating_point() else source.long()
    lowest, highest = numbers.min().item(), numbers.max().item()
    if not max(highest, -lowest) > _EXACT_UP_TO[dtype] or highest > torch.finfo(dtype).max:
        return
    if source.is_floating_point() and not (highest < _LARGEST_WITH_A_FRACTION and numbers.equal(numbers.round())):
        return
    if numbers.to(dtype).to(numbers.dtype).equal(numbers) or places.is_in_a_repair():
        return
    distinct = numbers.unique()
    # Masks have two values. Signed numbers with gaps between them, such as samples of sound, are quantities.
    if (source.is_floating_point() and len(distinct) < 3) or (lowest < 0 and len(distinct) <= highest - lowest):
        return
    left = len(distinct.to(dtype).float().unique())
    if left == len(distinct) and (name in _PROMOTING or source.is_floating_point()):  # Such as lengths and sizes.
        return
    message = (
        f"{name if name in (*_RANGES, *_PROMOTING) else 'a cast'} rounded whole numbers to {dtype_name(dtype)}, which "
        f"holds them exactly only up to {_EXACT_UP_TO[dtype]}."
    )
    wider = "float64" if dtype is torch.float32 else "float32"
    by_hand = f"keep positions and ids in int64 or {wider}, and cast only what is computed from them."
    sizes = f"{len(distinct):,} distinct values up to {highest:,.0f} became {left:,}."
    findings.tell(findings.Finding("whole_numbers_rounded", name, dtype, message, by_hand, sizes), places.here())
