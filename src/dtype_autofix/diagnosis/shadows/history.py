"""What a shadow remembers of its past: where its error grew the most, and where its operands had been rounded."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from operator import attrgetter

import torch

from dtype_autofix.core.events import dtype_name
from dtype_autofix.diagnosis import operators
from dtype_autofix.diagnosis.checks.causes import Cause
from dtype_autofix.diagnosis.shadows import drift
from dtype_autofix.diagnosis.shadows.drift import Drift
from dtype_autofix.numerics import casting
from dtype_autofix.recording.findings import Blame
from dtype_autofix.recording.records import Location
from dtype_autofix.source import stack

_EARLIER_LINES, _MOST_OPERANDS = 2, 4
_ONE_ROUNDING = {dtype: 0.2 * torch.finfo(dtype).eps for dtype in casting.FLOATS}
"""The drift that one rounding gives."""
_SMALLEST_FLOAT16 = 2.0**-24
"""An error below this is a large drift only where the result has underflowed. A cancellation leaves a larger one."""
_STEEP, _RARE = 3.0, 50.0
_ADDING = ("add", "sub", "rsub")


class Rounding:
    """The operator that last rounded a value to half precision."""

    def __init__(self, location: Location, dtype: torch.dtype, is_a_cast: bool, earlier: list[Rounding]) -> None:
        self.location, self.dtype, self.is_a_cast = location, dtype, is_a_cast
        self.weight = _weight_being_cast() if is_a_cast and not location.layer else ""
        """The weight or buffer that it has rounded, if it is part of a model's cast."""
        self.earlier_lines = lines_of(earlier, but=location) if earlier else []


def _weight_being_cast() -> str:
    for frame in stack.frames():
        if frame.f_code.co_name == "_apply" and stack.module_name(frame) == "torch.nn.modules.module":
            variables = stack.variables_of(frame)
            return f"{type(variables.get('self')).__name__}.{variables.get('key')}"
    return ""


def lines_of(roundings: Sequence[Rounding], but: Location) -> list[Location]:
    """The latest few lines that have rounded. The cast of a whole model would be among all of them, and says little."""
    seen, found = {but.line}, []
    for location in [each.location for each in roundings if not each.weight] + [
        earlier for each in roundings for earlier in each.earlier_lines
    ]:
        if (line := location.line) not in seen:
            seen.add(line)
            found.append(location)
            if len(found) == _EARLIER_LINES:
                break
    return found


@dataclass
class Growth:
    """How much the drift has grown over the operators that have run in a row at one line.

    They are taken together because in a running total no single one of them stands out.
    """

    location: Location
    drift_before: float
    gain: float
    """The drift after them, over `drift_before`."""
    values: int
    operator: str
    """The one among them with the largest gain. The next three fields are about it too."""
    operators_gain: float
    has_underflowed: bool
    roundings: list[Rounding]
    """Those of its operands, the worst first."""

    @property
    def has_a_steep_operator(self) -> bool:
        return self.operators_gain >= _STEEP

    def as_blame(self) -> Blame:
        rounding = self.roundings[0]
        return Blame(
            self.location,
            self.operator,
            dtype_name(rounding.dtype),
            is_one_operators_doing=self.has_a_steep_operator,
            has_underflowed=self.has_underflowed,
            rounded_at=rounding.location,
            rounded_by_a_cast=rounding.is_a_cast,
            rounded_weight=rounding.weight,
            also_rounded_at=tuple(lines_of(self.roundings, but=rounding.location)),
        )

    def with_gain(self, gain: float) -> Growth:
        steepest = self.operator, self.operators_gain, self.has_underflowed, self.roundings
        return Growth(self.location, self.drift_before, gain, self.values, *steepest)

    def may_be_chance(self, times: int) -> bool:
        """Whether a mean or a difference may just have been small. For n values, a gain of g comes once in g ** n."""
        return self.has_a_steep_operator and self.gain < _RARE ** (1 / max(self.values * times, 1))


@dataclass
class History:
    """The drift of a sample of a shadow, and where it came from."""

    drift: Drift
    share: float
    """That of `drift`."""
    operator: str
    rounding: Rounding
    latest: Growth
    """That at the line which made the value."""
    blamed: Growth
    """The largest so far."""
    is_a_gradient: bool
    is_zero: bool
    """The true value is 0 as far as float32 can tell, so a relative drift has no meaning."""
    operands: Sequence[tuple[Growth | None, Rounding]] = ()
    """For each operand, the worst first: where that had lost its value, if it had, and its last rounding."""
    cause: Cause | None = None
    """An inf or a NaN among its ancestors that is reported already, or is deliberate."""

    def blame_for_a_nan(self) -> Blame:
        """A NaN comes from single values, which the samples may have missed. Then the last roundings are named."""
        for lost_at, _ in self.operands:
            if lost_at:
                return lost_at.as_blame()
        roundings = [rounding for _, rounding in self.operands] or [self.rounding]
        return replace(
            self.latest, location=roundings[0].location, has_underflowed=False, roundings=roundings
        ).as_blame()

    @property
    def is_lost(self) -> bool:
        return not self.is_zero and self.share > drift.limit(self.is_a_gradient)

    @property
    def severity(self) -> tuple[bool, float]:
        return self.is_lost, self.share

    def of_a_part(self, part: Drift) -> History:
        """The history of a view, such as a diagonal. If it is far smaller than the rest, that hid its cancellation."""
        gain = part.share / max(self.share, self.latest.drift_before)
        is_small = _STEEP**2 * part.size / part.values <= self.drift.size / max(self.drift.values, 1)
        if self.is_lost or not is_small or gain < _STEEP:
            return self
        growth = self.blamed if self.blamed.gain > gain else replace(self.latest, operator=self.operator)
        return replace(self, blamed=replace(growth, gain=gain, values=part.values, operators_gain=gain))


def of_result(name: str, location: Location, dtype: torch.dtype, measured: Drift, operands: list[History]) -> History:
    """Work out the history of an operator's result from those of its operands."""
    share, is_a_cast = measured.share, name in operators.CASTS
    is_a_gradient, cause = location.is_backward, None
    for each in operands:
        is_a_gradient, cause = is_a_gradient or each.is_a_gradient, cause or each.cause
    if len(operands) > 1:
        operands = _that_matter_worst_first(name, measured, operands)
    worst, earlier = operands[0] if operands else None, [each.rounding for each in operands]
    has_rounded = not worst or (dtype in casting.HALVES and name not in operators.MOVING)
    rounding = Rounding(location, dtype, is_a_cast, earlier) if has_rounded else earlier[0]
    blamed = latest = _growth_at(
        location, name, dtype, measured, operands, earlier if worst and not is_a_cast else [rounding]
    )
    if worst and share > drift.limit(is_a_gradient) and worst.is_lost:  # What follows from a loss is no new cause.
        blamed = worst.blamed
    else:
        for each in operands:
            gain = min(each.blamed.gain, share / each.blamed.drift_before)  # An error that was diluted counts for less.
            if gain > blamed.gain:
                blamed = each.blamed if gain == each.blamed.gain else each.blamed.with_gain(gain)
    stays_zero = worst is not None and worst.is_zero and share > min(worst.share, 1) / 2
    # A result that is far too large, such as a quotient, is no true 0 if its operand was lost already.
    is_zero = stays_zero or (share > drift.NOISE and (is_a_gradient or not (cause or (worst and worst.is_lost))))
    own = [(each.blamed if each.is_lost else None, each.rounding) for each in operands]
    return History(measured, share, name, rounding, latest, blamed, is_a_gradient, is_zero, own, cause)


def _that_matter_worst_first(name: str, measured: Drift, operands: list[History]) -> list[History]:
    if any(each.is_lost for each in operands):  # One true 0 among them must not hide the result's drift.
        operands = [each for each in operands if not each.is_zero]
    if name in _ADDING:  # A term that is too small to matter may have any drift.
        operands = [each for each in operands if 16 * _mean_error(each.drift) >= _mean_error(measured)] or operands
    return sorted(operands, key=attrgetter("share"), reverse=True)[:_MOST_OPERANDS]


def _mean_error(measured: Drift) -> float:
    return measured.error / max(measured.values, 1)


def _growth_at(
    location: Location,
    name: str,
    dtype: torch.dtype,
    measured: Drift,
    operands: list[History],
    roundings: list[Rounding],
) -> Growth:
    """Measure the growth at this line. Earlier operators of the line count towards it."""
    share, before = measured.share, _ONE_ROUNDING[roundings[0].dtype]
    has_underflowed = dtype is torch.float16 and _mean_error(measured) < _SMALLEST_FLOAT16**2
    own_gain = share / (max(before, operands[0].share) if operands else before)
    growth = Growth(location, before, 0, measured.values, name, own_gain, has_underflowed, roundings)
    for each in operands:
        is_in_a_row = each.latest.location == location
        before = max(before, each.latest.drift_before if is_in_a_row else each.share)
        if is_in_a_row and each.latest.operators_gain > growth.operators_gain:
            growth = each.latest.with_gain(0)
    growth.drift_before, growth.gain = before, share / before
    # One term of a long total may have been steep by chance. The others dilute that.
    growth.operators_gain = min(growth.operators_gain, growth.gain)
    return growth
