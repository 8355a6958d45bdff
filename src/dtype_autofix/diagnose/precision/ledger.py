"""Gathers the drift at each place where numbers leave, and judges it."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Iterable
from typing import NamedTuple

from torch import Tensor

from dtype_autofix.core.callsites import CallSite
from dtype_autofix.diagnose import findings, places
from dtype_autofix.diagnose.precision import blame, drift, twins
from dtype_autofix.diagnose.precision.history import History
from dtype_autofix.output.text import printable

_FEWEST_VALUES = 16
"""A single number may be near 0 by chance, so it is judged with the ones that were read before it."""
_MOST_ACCOUNTS = 4096


class Reading(NamedTuple):
    drift: drift.Drift
    history: History


class _Account:
    def __init__(self, what: str, site: CallSite) -> None:
        self.what, self.site = what, site
        self.recent: deque[Reading] = deque(maxlen=_FEWEST_VALUES)
        self.worst, self.has_a_finding = -1.0, False

    def add(self, reading: Reading) -> None:
        self.recent.appendleft(reading)
        for count in range(1, len(self.recent) + 1):
            if (latest := _together(list(self.recent)[:count])).drift.values >= _FEWEST_VALUES:
                self.judge(latest, count)
                break

    def judge(self, reading: Reading, reads: int) -> None:
        share = reading.drift.share
        if share > self.worst:
            self.worst = share
            findings.record(drift=share, place=printable(f"{self.what} at {self.site}"))
        is_lost = share > drift.limit(reading.history.is_a_gradient) and not reading.history.blamed.may_be_chance(reads)
        if is_lost and not self.has_a_finding:
            self.has_a_finding = True
            blame.tell(reading.history.blamed, share, self.what, self.site)


_accounts: dict[tuple[object, ...], _Account] = {}
_gradients: dict[tuple[str, CallSite], Reading] = {}


def _together(readings: list[Reading]) -> Reading:
    """It has the history of the one with the most error."""
    worst = max(readings, key=lambda each: each.drift.error)
    return Reading(drift.pooled(each.drift for each in readings), worst.history)


def _measure(tensor: Tensor, kept: Tensor | None = None) -> Reading | None:
    twin = twins.of(tensor)
    if twin is None or twin.history is None or twin.history.is_zero:
        return None
    pair = twins.as_real(tensor), twins.as_real(twin.shadow_of(tensor))
    measured = drift.of_all(*(pair if kept is None else (each[kept] for each in pair)))
    if not measured.size or measured.share > drift.NOISE:
        return None
    return Reading(measured, twin.history if twins.is_whole(tensor) else twin.history.of_a_part(measured))


def _account(what: str, site: CallSite, *more: object) -> _Account:
    if len(_accounts) > _MOST_ACCOUNTS:
        close()
    return _accounts.setdefault((what, site, *more), _Account(what, site))


def read(tensors: Iterable[Tensor], what: str, kept: Tensor | None = None) -> None:
    """One line may read several quantities. They are told apart by where they were computed."""
    readings = [reading for each in tensors if (reading := _measure(each, kept))]
    if readings and not places.is_in_a_repair():
        reading = _together(readings)
        _account(what, places.on_the_stack().site, reading.history.latest.place).add(reading)


def gather_gradients(tensors: Iterable[Tensor], what: str) -> None:
    """Those of one step are judged as one vector, since some weights have a gradient of nearly 0."""
    if readings := [reading for reading in map(_measure, tensors) if reading]:
        key = what, places.on_the_stack().site
        _gradients[key] = _together([*readings, _gradients[key]] if key in _gradients else readings)


def judge_gradients() -> None:
    while _gradients:
        key, reading = _gradients.popitem()
        _account(*key).add(reading)


def close() -> None:
    """Judges the places that have read too few numbers so far."""
    judge_gradients()
    accounts = list(_accounts.values())
    _accounts.clear()
    for account in accounts:
        if account.worst < 0:
            account.judge(_together(list(account.recent)), len(account.recent))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_accounts.clear)
    os.register_at_fork(after_in_child=_gradients.clear)
