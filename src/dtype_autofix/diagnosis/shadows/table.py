"""Gathers the drift at each output, and reports the outputs that are further from float32 than rounding explains."""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Hashable
from typing import NamedTuple

from dtype_autofix.core.events import dtype_name
from dtype_autofix.diagnosis.shadows import drift
from dtype_autofix.diagnosis.shadows.history import History, Rounding, lines_of
from dtype_autofix.diagnosis.state import detection_of
from dtype_autofix.recording.findings import Gap, Output, OutputDrift, PrecisionLost, Unwatched
from dtype_autofix.recording.sinks import Recorder

_FEWEST_VALUES = 16
"""A single number may be near 0 by chance, so it is judged with the ones that were read before it."""
_MOST_SERIES = 4096


class Measurement(NamedTuple):
    drift: drift.Drift
    history: History


def combined(measurements: list[Measurement]) -> Measurement:
    """Pool the drifts. The result has the history of the one with the most error."""
    worst = max(measurements, key=lambda each: each.drift.error)
    return Measurement(drift.pooled(each.drift for each in measurements), worst.history)


class _Series:
    """The latest measurements of one quantity at one output."""

    def __init__(self, output: Output) -> None:
        self.output, self.worst = output, -1.0
        self.latest_first: deque[Measurement] = deque(maxlen=_FEWEST_VALUES)
        self.has_a_finding = False


class DriftTable:
    """The drifts that go into one report."""

    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self._series: dict[Hashable, _Series] = {}
        self._gradients: dict[Output, Measurement] = {}
        self._blamed: weakref.WeakSet[Rounding] = weakref.WeakSet()

    def add(self, output: Output, measurement: Measurement, quantity: Hashable = None) -> None:
        """One line may read several quantities."""
        if len(self._series) > _MOST_SERIES and not self._gradients:
            self.finish()
        series = self._series.setdefault((output, quantity), _Series(output))
        series.latest_first.appendleft(measurement)
        for count in range(1, len(series.latest_first) + 1):
            if (latest := combined(list(series.latest_first)[:count])).drift.values >= _FEWEST_VALUES:
                self._judge(series, latest, count)
                break

    def add_gradients(self, output: Output, measurement: Measurement) -> None:
        """Those of one step are judged as one vector, since some weights have a gradient of nearly 0."""
        earlier = self._gradients.get(output)
        self._gradients[output] = combined([measurement, earlier]) if earlier else measurement

    def judge_gradients(self) -> None:
        while self._gradients:
            self.add(*self._gradients.popitem())

    def finish(self) -> None:
        """Judge the outputs that have had too few numbers so far."""
        self.judge_gradients()
        for series in list(self._series.values()):
            if series.worst < 0:
                self._judge(series, combined(list(series.latest_first)), len(series.latest_first))
        self.forget()

    def forget(self) -> None:
        self._series.clear()
        self._gradients.clear()

    def _judge(self, series: _Series, measurement: Measurement, reads: int) -> None:
        share, past = measurement.drift.share, measurement.history
        if share > series.worst:
            series.worst = share
            self.recorder.write(OutputDrift(series.output, share))
        if share > drift.limit(past.is_a_gradient) and not (series.has_a_finding or past.blamed.may_be_chance(reads)):
            series.has_a_finding = True
            self._report(past, series.output, share)

    def _report(self, past: History, output: Output, share: float) -> None:
        """One rounded tensor may spoil several lines, and a line may run in several layers. Each is one finding."""
        growth, rounding = past.blamed, past.blamed.roundings[0]
        location = growth.location
        code = location.layer if location.layer and location.library else location.site
        is_new = self.recorder.is_new((PrecisionLost, code)) and rounding not in self._blamed
        self._blamed.add(rounding)
        if not is_new:
            return
        symptom = PrecisionLost(
            location,
            growth.operator,
            dtype_name(rounding.dtype),
            output,
            share,
            is_one_operators_doing=growth.has_a_steep_operator,
            has_underflowed=growth.has_underflowed,
            rounded_at=rounding.location,
            rounded_by_a_cast=rounding.is_a_cast,
            rounded_weight=rounding.weight,
            also_rounded_at=tuple(lines_of(growth.roundings, but=rounding.location.site)),
        )
        self.recorder.write(detection_of(symptom), symptom.key)


class DriftTables(list[DriftTable]):
    """One table for each report that has asked for precision."""

    def forget(self) -> None:
        for table in self:
            table.forget()

    def cannot_watch(self, gap: Gap, name: str = "") -> None:
        for table in self:
            table.recorder.write(Unwatched(gap, name))
