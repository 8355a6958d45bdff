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
_AVERAGING = (*_ADDING, "mul", "div", "to_copy")
_ROUNDING_OF_A_SHARE, _MOST_SOURCES = 0.01, 6
_SAMPLE_SIZE, _FEWEST_STEPS, _SHARE_STUCK = 16, 4, 0.75
_BY_HAND = "keep the average or the total in float32, and add value.float() to it."
_MOSTLY_UNMOVED = batches.Check(lambda share: share >= _SHARE_STUCK)


class Streak(NamedTuple):
    """The tag of a value that has been stuck."""

    place: places.Place
    steps: int
    lost: list[float]


_sources = tags.Table()
"""For a tensor that has been computed from half tensors of its shape, the addresses of the nearest few."""


def look_before(step: Step) -> None:
    if _adds_to(step, step.inputs[0]) or _writes_back(step):
        step.sample = _sample_of(step.inputs[0])


def look(step: Step, output: Tensor) -> None:
    if step.operator.name in _HANDING_ON and (streak := tags.first(step, Streak)):
        tags.put(output, streak)
    if step.operator.name == "copy" and step.sample is not None:
        _look_at_a_write_back(step, output)
    if step.operator.name in _AVERAGING and not any(each.requires_grad and not each.is_leaf for each in step.inputs):
        _sources.set(output, None if step.operator.is_in_place else _sources_of(step, output))
    if not _adds_to(step, output):
        return
    after = _sample_of(output)
    for index, value in enumerate(step.args[: 2 if step.operator.name == "add" and step.sample is None else 1]):
        if isinstance(value, Tensor) and value.shape == output.shape:
            before = _sample_of(value) if step.sample is None else step.sample
            if batches.is_odd(_MOSTLY_UNMOVED, (before == after).mean(dtype=torch.float32), step, output):
                values = before.tolist()
                _judge(step, output, index, values, after.tolist(), _added_to(values, step, output, index))


def _sources_of(step: Step, output: Tensor) -> tuple[int, ...] | None:
    alike = [each for each in step.inputs if each.size() == output.size()]  # A lazy weight has no `shape`.
    halves = [tags.address_of(each) for each in alike if each.dtype in casting.HALVES]
    return (*halves, *(address for each in alike for address in _sources.get(each) or ()))[:_MOST_SOURCES] or None


def _writes_back(step: Step) -> bool:
    """As in average.copy_(average * 0.999 + weight * 0.001). A master weight does not come from what it overwrites."""
    if step.operator.name != "copy" or len(step.inputs) != 2:
        return False
    target, source = step.inputs
    is_narrowed = target.dtype in casting.HALVES and casting.loses_precision(source.dtype, target.dtype)
    return is_narrowed and target.numel() > 0 and tags.address_of(target) in (_sources.get(source) or ())


def _look_at_a_write_back(step: Step, output: Tensor) -> None:
    assert step.sample is not None
    _sources.set(step.inputs[1], None)
    if batches.is_odd(_MOSTLY_UNMOVED, (step.sample == (after := _sample_of(output))).float().mean(), step, output):
        before = step.sample.tolist()
        added = [new - old for new, old in zip(_sample_of_operand(step.inputs[1], output), before)]
        _judge(step, output, 0, before, after.tolist(), added)


def _adds_to(step: Step, tensor: Tensor) -> bool:
    is_candidate = step.operator.name in _ADDING and tensor.dtype in casting.HALVES
    return is_candidate and tensor.numel() > 0 and not places.in_backward()


def _sample_of(tensor: Tensor) -> Tensor:
    return tensor.take(_positions(tensor.numel(), tensor.device))


def _sample_of_operand(value: Any, like: Tensor) -> list[float]:
    if isinstance(value, Tensor) and value.dim():
        return _sample_of(value.expand(like.shape)).tolist()
    number = value.item() if isinstance(value, Tensor) else value  # `float` warns of a tensor that has a gradient.
    return [float(number)] * len(_positions(like.numel(), like.device))


@functools.lru_cache(maxsize=256)
def _positions(size: int, device: torch.device) -> Tensor:
    return torch.arange(0, size, size // _SAMPLE_SIZE | 1, device=device)[: 2 * _SAMPLE_SIZE].clone()


def _added_to(before: list[float], step: Step, output: Tensor, index: int) -> list[float]:
    other = _sample_of_operand(step.args[1 - index], output)
    if step.operator.name == "lerp":
        weights = _sample_of_operand(step.args[2], output)
        return [(end - start) * weight for start, end, weight in zip(before, other, weights)]
    # An average of a frozen weight already is that weight.
    return [] if other == before else [each * (step.kwargs.get("alpha", 1) if index == 0 else 1) for each in other]


def _is_a_share_of_itself(before: list[float], added: list[float]) -> bool:
    """That is so in an average of a frozen weight too, where it only makes up for the decay."""
    shares = [part / value for part, value in zip(added, before) if value]
    return len(set(before)) > 2 and max(shares) - min(shares) <= _ROUNDING_OF_A_SHARE * abs(shares[0])


def _judge(step: Step, output: Tensor, index: int, before: list[float], after: list[float], added: list[float]) -> None:
    updated = [position for position, each in enumerate(added) if each]
    if not updated or sum(before[each] == after[each] for each in updated) < _SHARE_STUCK * len(updated):
        return
    if _is_a_share_of_itself(before, added):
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
