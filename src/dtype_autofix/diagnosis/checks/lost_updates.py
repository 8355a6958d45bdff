"""Finds an average or a total that no longer moves, because what is added to it is rounded away.

One lost addition is ordinary rounding. So a finding needs the same value to be stuck at the same line several times in
a row, until what was lost would have moved it.
"""

from __future__ import annotations

import operator as arithmetic
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dtype_autofix.diagnosis import reads
from dtype_autofix.diagnosis.checks.base import Check, Result
from dtype_autofix.diagnosis.operators import Operator, OperatorCall
from dtype_autofix.diagnosis.reads import Reader
from dtype_autofix.intercept import optimizers
from dtype_autofix.numerics import casting
from dtype_autofix.recording.findings import UpdatesLost
from dtype_autofix.recording.records import Location
from dtype_autofix.recording.samples import positions, sample_of

_ADDING = ("add", "sub", "lerp")
_HANDING_ON = ("mul", "div", "copy", "to_copy", "clone")
_AVERAGING = (*_ADDING, "mul", "div", "to_copy")
_ROUNDING_OF_A_SHARE, _MOST_SOURCES = 0.01, 6
_SAMPLE_SIZE, _FEWEST_STEPS, _SHARE_STUCK = 32, 4, 0.75


class Streak(NamedTuple):
    """The tag of a value that has been stuck."""

    location: Location
    steps: int
    lost: list[float]
    """The total that has been rounded away, for each value of the sample."""


class LostUpdateCheck(Check):
    follows_tags = True

    def applies_to(self, operator: Operator, dtype: torch.dtype) -> bool:
        if operator.is_in_place:
            return dtype in casting.HALVES and operator.name in (*_ADDING, "copy")
        return dtype in casting.FLOATS and operator.name in _AVERAGING

    def before_op(self, call: OperatorCall) -> None:
        if _adds_to(call, call.inputs[0]) or _writes_back(call):
            call.sample_before = _sample_of(call.inputs[0]).clone()

    def after_op(self, call: OperatorCall, result: Result) -> Reader | None:
        name = call.operator.name
        if call.tags and name in _HANDING_ON and (streak := call.tag_of_type(Streak)):
            result.notes.tag = streak
        if name in _AVERAGING and not call.operator.is_in_place:
            result.notes.half_sources = _half_sources_of(call, result.tensor)
        if name == "copy":
            return None if call.sample_before is None else self._check_a_write_back(call, result)
        return self._check_a_sum(call, result) if _adds_to(call, result.tensor) else None

    def _check_a_sum(self, call: OperatorCall, result: Result) -> Reader:
        output = result.tensor
        if call.sample_before is not None:
            samples = {0: call.sample_before}
        else:  # Either term of an addition may be the total.
            terms = enumerate(call.args[: 2 if call.operator.name == "add" else 1])
            samples = {index: _sample_of(each) for index, each in terms if _may_be_the_total(each, output)}
        if not samples:
            return
        after, *befores = yield [_sample_of(output), *samples.values()]
        for index, before in zip(samples, befores):
            if _is_mostly_unmoved(before, after):
                self._extend_the_streak(call, result, index, before, after, _added_to(before, call, output, index))

    def _check_a_write_back(self, call: OperatorCall, result: Result) -> Reader:
        assert call.sample_before is not None
        call.notes[1].half_sources = ()
        before, after = yield [call.sample_before, _sample_of(result.tensor)]
        if _is_mostly_unmoved(before, after):
            added = [new - old for new, old in zip(_values_of(call.inputs[1], result.tensor), before)]
            self._extend_the_streak(call, result, 0, before, after, added)

    def _extend_the_streak(
        self,
        call: OperatorCall,
        result: Result,
        index: int,
        before: list[float],
        after: list[float],
        added: list[float],
    ) -> None:
        updated = [position for position, each in enumerate(added) if each]
        if not updated or sum(before[each] == after[each] for each in updated) < _SHARE_STUCK * len(updated):
            return
        if _is_a_share_of_itself(before, added):
            return
        location, streak = self.state.location_of(call), call.tags[index] if index < len(call.tags) else None
        if type(streak) is not Streak or streak.location != location or len(streak.lost) != len(added):
            streak = Streak(location, 0, [0.0] * len(added))
        streak = result.notes.tag = Streak(location, streak.steps + 1, list(map(arithmetic.add, streak.lost, added)))
        resolution = torch.finfo(result.tensor.dtype).eps / 4
        would_move = sum(abs(streak.lost[each]) > resolution * abs(before[each]) for each in updated)
        if streak.steps >= _FEWEST_STEPS and would_move >= len(updated) / 2:
            self.state.report(UpdatesLost(*self.facts_of(call, result)))


def _half_sources_of(call: OperatorCall, output: Tensor) -> tuple[int, ...]:
    own: tuple[int, ...] = ()
    earlier: tuple[int, ...] = ()
    for tensor, notes in zip(call.inputs, call.notes):
        if tensor.requires_grad and not tensor.is_leaf:  # An activation is no average.
            return ()
        is_half = tensor.dtype in casting.HALVES
        if (is_half or notes.half_sources) and tensor.size() == output.size():  # A lazy weight has no `shape`.
            own += (notes.address,) if is_half else ()
            earlier += notes.half_sources
    return (own + earlier)[:_MOST_SOURCES]


def _writes_back(call: OperatorCall) -> bool:
    """As in average.copy_(average * 0.999 + weight * 0.001). A master weight does not come from what it overwrites."""
    if call.operator.name != "copy" or len(call.inputs) != 2 or call.notes[0].address not in call.notes[1].half_sources:
        return False
    target, source = call.inputs
    return casting.loses_precision(source.dtype, target.dtype) and _is_checked(target)


def _adds_to(call: OperatorCall, total: Tensor) -> bool:
    return call.operator.name in _ADDING and total.dtype in casting.HALVES and _is_checked(total)


def _is_checked(total: Tensor) -> bool:
    """Optimizers lose much of each moment's update in any healthy run, and some carry the remainder over."""
    return total.numel() > 0 and (torch.is_grad_enabled() or not optimizers.is_inside_a_step())


def _may_be_the_total(term: Any, output: Tensor) -> bool:
    return isinstance(term, Tensor) and term.shape == output.shape and term.is_floating_point()


def _sample_of(tensor: Tensor) -> Tensor:
    return sample_of(tensor, _SAMPLE_SIZE)


def _is_mostly_unmoved(before: list[float], after: list[float]) -> bool:
    return sum(map(arithmetic.eq, before, after)) >= _SHARE_STUCK * len(before)


def _values_of(operand: Any, like: Tensor) -> list[float]:
    """An operand's values at the positions of the sample."""
    if isinstance(operand, Tensor):
        return reads.read([_sample_of(operand.expand(like.shape))])[0]
    return [float(operand)] * len(positions(like.numel(), _SAMPLE_SIZE))


def _added_to(before: list[float], call: OperatorCall, output: Tensor, index: int) -> list[float]:
    other = _values_of(call.args[1 - index], output)
    if call.operator.name == "lerp":
        weights = _values_of(call.args[2], output)
        return [(end - start) * weight for start, end, weight in zip(before, other, weights)]
    # An average of a frozen weight already is that weight.
    return [] if other == before else [each * (call.kwargs.get("alpha", 1) if index == 0 else 1) for each in other]


def _is_a_share_of_itself(before: list[float], added: list[float]) -> bool:
    """That is so in an average of a frozen weight too, where it only makes up for the decay."""
    shares = [part / value for part, value in zip(added, before) if value]
    return len(set(before)) > 2 and max(shares) - min(shares) <= _ROUNDING_OF_A_SHARE * abs(shares[0])
