"""Finds an average or a total that no longer moves, because what is added to it is rounded away.

One lost addition is ordinary rounding. So a finding needs the same value to be stuck at the same line several times in
a row, until what was lost would have moved it.
"""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dtype_autofix.core.events import dtype_name
from dtype_autofix.diagnose import batches, findings, places, tags
from dtype_autofix.diagnose.operators import Step
from dtype_autofix.numerics import casting

_ADDING = ("add", "sub", "lerp")
_HANDING_ON = ("mul", "div", "copy", "to_copy", "clone")
_SAMPLE_SIZE, _FEWEST_STEPS, _SHARE_STUCK = 16, 4, 0.75
_BY_HAND = "keep the average or the total in float32, and add value.float() to it."
_MOSTLY_UNMOVED = batches.Check(lambda share: share >= _SHARE_STUCK)


class Streak(NamedTuple):
    """The tag of a value that has been stuck."""

    place: places.Place
    steps: int
    lost: list[float]


def look_before(step: Step) -> None:
    if _adds_to(step, step.inputs[0]):
        step.sample = _sample_of(step.inputs[0])


def look(step: Step, output: Tensor) -> None:
    if step.operator.name in _HANDING_ON and (streak := tags.first(step, Streak)):
        tags.put(output, streak)
    if not _adds_to(step, output):
        return
    after = _sample_of(output)
    for index, value in enumerate(step.args[: 2 if step.operator.name == "add" and step.sample is None else 1]):
        if isinstance(value, Tensor) and value.shape == output.shape:
            before = _sample_of(value) if step.sample is None else step.sample
            if batches.is_odd(_MOSTLY_UNMOVED, (before == after).mean(dtype=torch.float32), step, output):
                _judge(step, output, index, before.tolist(), after.tolist())


def _adds_to(step: Step, tensor: Tensor) -> bool:
    is_candidate = step.operator.name in _ADDING and tensor.dtype in casting.HALVES
    return is_candidate and tensor.numel() > 0 and not places.in_backward()


def _sample_of(tensor: Tensor) -> Tensor:
    return tensor.take(_positions(tensor.numel(), tensor.device))


def _sample_of_operand(value: Any, like: Tensor) -> list[float]:
    if isinstance(value, Tensor) and value.dim():
        return _sample_of(value.expand(like.shape)).tolist()
    return [float(value)] * len(_positions(like.numel(), like.device))


@functools.lru_cache(maxsize=256)
def _positions(size: int, device: torch.device) -> Tensor:
    return torch.arange(0, size, size // _SAMPLE_SIZE | 1, device=device)[: 2 * _SAMPLE_SIZE].clone()


def _judge(step: Step, output: Tensor, index: int, before: list[float], after: list[float]) -> None:
    other = _sample_of_operand(step.args[1 - index], output)
    if step.operator.name == "lerp":
        weights = _sample_of_operand(step.args[2], output)
        added = [(end - start) * weight for start, end, weight in zip(before, other, weights)]
    else:
        added = [each * (step.kwargs.get("alpha", 1) if index == 0 else 1) for each in other]
    updated = [position for position, each in enumerate(added) if each]
    if not updated or sum(before[each] == after[each] for each in updated) < _SHARE_STUCK * len(updated):
        return
    # Optimizers lose much of each moment's update in any healthy run, and some carry the remainder over.
    if places.is_in_an_optimizer():
        return
    place, streak = places.here(), step.tags[index] if index < len(step.tags) else None
    if type(streak) is not Streak or streak.place != place or len(streak.lost) != len(added):
        streak = Streak(place, 0, [0.0] * len(added))
    streak = Streak(place, streak.steps + 1, [total + each for total, each in zip(streak.lost, added)])
    tags.put(output, streak)
    resolution = torch.finfo(output.dtype).eps / 4
    would_move = sum(abs(streak.lost[each]) > resolution * abs(before[each]) for each in updated)
    if streak.steps >= _FEWEST_STEPS and would_move >= len(updated) / 2:
        message = f"a value in {dtype_name(output.dtype)} no longer moves, because what is added to it is rounded away."
        findings.tell(findings.Finding("updates_lost", step.operator.name, output.dtype, message, _BY_HAND), place)
