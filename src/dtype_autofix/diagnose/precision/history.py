"""What a shadow remembers of its past: where its error grew the most, and where its operands had been rounded."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch

from dtype_autofix.core.callsites import CallSite
from dtype_autofix.diagnose import operators, places
from dtype_autofix.diagnose.precision import drift
from dtype_autofix.diagnose.precision.drift import Drift
from dtype_autofix.numerics import casting

_EARLIER_LINES, _MOST_OPERANDS = 2, 4
_ROUNDING_IN_EPSILONS = 0.2
"""The RMS of one rounding."""
_SMALLEST_FLOAT16 = 2.0**-24
"""An error below this is a large drift only where the result has underflowed. A cancellation leaves a larger one."""
_STEEP, _RARE = 3.0, 50.0
_ADDING = ("add", "sub", "rsub")


class Rounding:
    is_blamed = False

    def __init__(self, place: places.Place, dtype: torch.dtype, is_a_cast: bool, earlier: list[Rounding]) -> None:
        self.place, self.dtype, self.is_a_cast = place, dtype, is_a_cast
        self.member = places.member_being_cast() if is_a_cast and not place.layer else ""
        self.earlier_lines = lines_of(earlier, but=place.site)


def lines_of(roundings: Sequence[Rounding], but: CallSite) -> list[CallSite]:
    """The latest few. The cast of a whole model would be among all of them, and says little."""
    own = [each.place.site for each in roundings if not each.member]
    lines = dict.fromkeys([*own, *(line for each in roundings for line in each.earlier_lines)])
    return [line for line in lines if line != but][:_EARLIER_LINES]


class Growth(NamedTuple):
    """The operators that have run in a row at one place. In a running total, no single one of them stands out."""

    place: places.Place
    drift_before: float
    gain: float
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

    def may_be_chance(self, times: int) -> bool:
        """Any mean or difference is sometimes small. For n values, a gain of g comes about once in g ** n."""
        return self.has_a_steep_operator and self.gain < _RARE ** (1 / max(self.values * times, 1))


class History(NamedTuple):
    drift: Drift
    operator: str
    rounding: Rounding
    latest: Growth
    blamed: Growth
    is_a_gradient: bool
    is_zero: bool
    """The true value is 0 as far as float32 can tell, so a relative drift has no meaning."""

    @property
    def is_lost(self) -> bool:
        return not self.is_zero and self.drift.share > drift.limit(self.is_a_gradient)

    @property
    def severity(self) -> tuple[bool, float]:
        return self.is_lost, self.drift.share

    def of_a_part(self, part: Drift) -> History:
        """A diagonal or one value may be far smaller than the rest. The whole then hid that its operator cancelled."""
        gain = part.share / max(self.drift.share, self.latest.drift_before)
        is_small = _STEEP**2 * part.size / part.values <= self.drift.size / max(self.drift.values, 1)
        if self.is_lost or not is_small or gain < _STEEP:
            return self
        growth = self.blamed if self.blamed.gain > gain else self.latest._replace(operator=self.operator)
        return self._replace(blamed=growth._replace(gain=gain, values=part.values, operators_gain=gain))


def of_result(name: str, dtype: torch.dtype, measured: Drift, operands: list[History]) -> History:
    place, share = places.here(), measured.share
    is_a_gradient = place.is_backward or any(each.is_a_gradient for each in operands)
    if any(each.is_lost for each in operands):  # One true 0 among them must not excuse the result.
        operands = [each for each in operands if not each.is_zero]
    if name in _ADDING:  # A term that is too small to matter may have any drift.
        operands = [each for each in operands if 16 * _mean_error(each.drift) >= _mean_error(measured)] or operands
    operands = sorted(operands, key=lambda each: -each.drift.share)[:_MOST_OPERANDS]
    worst, earlier = operands[0] if operands else None, [each.rounding for each in operands]
    has_rounded = not worst or (dtype in casting.HALVES and name not in operators.MOVING)
    rounding = Rounding(place, dtype, name in operators.CASTS, earlier) if has_rounded else earlier[0]
    latest = _growth_at(
        place, name, dtype, measured, operands, earlier if worst and name not in operators.CASTS else [rounding]
    )
    if worst and worst.is_lost and share > drift.limit(is_a_gradient):  # What follows from a loss is no new cause.
        blamed = worst.blamed
    else:
        blamed = max([latest, *(_what_is_left(each.blamed, share) for each in operands)], key=lambda each: each.gain)
    stays_zero = worst is not None and worst.is_zero and share > min(worst.drift.share, 1) / 2
    return History(measured, name, rounding, latest, blamed, is_a_gradient, stays_zero or share > drift.NOISE)


def _mean_error(measured: Drift) -> float:
    return measured.error / max(measured.values, 1)


def _growth_at(
    place: places.Place,
    name: str,
    dtype: torch.dtype,
    measured: Drift,
    operands: list[History],
    roundings: list[Rounding],
) -> Growth:
    ordinary = _ROUNDING_IN_EPSILONS * torch.finfo(roundings[0].dtype).eps
    entered_with = [each.latest.drift_before if each.latest.place == place else each.drift.share for each in operands]
    before = max([ordinary, *entered_with])
    own_gain = measured.share / max([ordinary, *(each.drift.share for each in operands)])
    has_underflowed = dtype is torch.float16 and _mean_error(measured) < _SMALLEST_FLOAT16**2
    own = Growth(place, before, 0, measured.values, name, own_gain, has_underflowed, roundings)
    in_a_row = [each.latest for each in operands if each.latest.place == place]
    steepest = max([own, *in_a_row], key=lambda each: each.operators_gain)
    gain = measured.share / before
    # One term of a long total may have been steep by chance. The others dilute that.
    return steepest._replace(drift_before=before, gain=gain, operators_gain=min(steepest.operators_gain, gain))


def _what_is_left(growth: Growth, share: float) -> Growth:
    """An error that has been diluted since counts for less."""
    left = share / growth.drift_before
    return growth._replace(gain=left) if left < growth.gain else growth
