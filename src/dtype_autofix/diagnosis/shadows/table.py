"""Gathers the drift at each output, and reports the outputs that are further from float32 than rounding explains."""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Hashable
from typing import NamedTuple

from dtype_autofix.diagnosis.checks.causes import Cause
from dtype_autofix.diagnosis.shadows import drift
from dtype_autofix.diagnosis.shadows.history import History, Rounding
from dtype_autofix.diagnosis.state import SharedState
from dtype_autofix.recording.findings import Excuse, Gap, Output, OutputDrift, PrecisionLost, Symptom, Unwatched
from dtype_autofix.recording.sinks import Recorder

_FEWEST_VALUES = 16
"""A single number may be near 0 by chance, so it is judged with the ones that were read before it."""
_MOST_SERIES = 4096
_NOT_JUDGED = -1.0, -1.0


class Measurement(NamedTuple):
    drift: drift.Drift
    history: History
    cause: Cause | None
    """An earlier inf or NaN that has been reported, or is deliberate."""


def combined(measurements: list[Measurement]) -> Measurement:
    """Pool the drifts. The result has the history of the worst."""
    worst = max(measurements, key=lambda each: (each.drift.non_finite, each.drift.error))
    return worst._replace(drift=drift.pooled(each.drift for each in measurements))


class _Series:
    """The latest measurements of one quantity at one output."""

    def __init__(self, output: Output) -> None:
        self.output, self.worst = output, _NOT_JUDGED
        self.latest_first: deque[Measurement] = deque(maxlen=_FEWEST_VALUES)
        self.finding: PrecisionLost | None = None


class DriftTable:
    """The drifts that go into one report."""

    def __init__(self, state: SharedState, recorder: Recorder, max_drift: float) -> None:
        self._state, self.recorder, self._max_drift = state, recorder, max_drift
        self._series: dict[Hashable, _Series] = {}
        self._gradients: dict[Output, Measurement] = {}
        self._by_rounding: weakref.WeakKeyDictionary[Rounding, PrecisionLost] = weakref.WeakKeyDictionary()
        self._by_code: dict[Hashable, PrecisionLost] = {}

    def add(self, output: Output, measurement: Measurement, quantity: Hashable = None) -> None:
        """One line may read several quantities."""
        if len(self._series) > _MOST_SERIES and not self._gradients:
            self.finish()
        if measurement.cause and measurement.cause.symptom is None:  # A scaler will skip this step.
            return
        series = self._series.setdefault((output, quantity), _Series(output))
        if measurement.drift.non_finite:
            self._judge(series, measurement, 1)
            return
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
            if series.worst is _NOT_JUDGED:
                self._judge(series, combined(list(series.latest_first)), len(series.latest_first))
        self.forget()

    def forget(self) -> None:
        self._series.clear()
        self._gradients.clear()

    def _judge(self, series: _Series, measurement: Measurement, reads: int) -> None:
        measured, past = measurement.drift, measurement.history
        row = OutputDrift(series.output, measured.share if measured.values else None, measured.non_finite_share)
        earlier = measurement.cause and measurement.cause.symptom
        if not measured.non_finite and measured.share <= drift.limit(past.is_a_gradient, self._max_drift):
            row = row._replace(excuse=Excuse.GRADIENTS if measured.share > self._max_drift else None)
        elif isinstance(earlier, Symptom):
            row = row._replace(excuse=Excuse.EARLIER_FINDING, finding=earlier)
        elif not (series.finding or measured.non_finite) and past.blamed.may_be_chance(reads):
            row = row._replace(excuse=Excuse.CHANCE)
        else:
            series.finding = series.finding or self._report(past, row)
            if series.finding.output != series.output:
                row = row._replace(excuse=Excuse.SAME_CAUSE, finding=series.finding)
        if row.severity > series.worst:
            series.worst = row.severity
            self.recorder.write(row, key=row[:4])

    def _report(self, past: History, row: OutputDrift) -> PrecisionLost:
        """One rounded tensor may spoil several lines, and a line may run in several layers. Each is one finding."""
        blame, rounding = past.blamed.as_blame(), past.blamed.roundings[0]
        location = blame.location
        code = location.layer_with_model if location.layer and location.library else (location.site, location.library)
        if not (symptom := self._by_code.get(code) or self._by_rounding.get(rounding)):
            symptom = PrecisionLost(location, blame.operator, blame.dtype, row.output, row.drift, row.non_finite, blame)
            self._state.report(symptom, recorder=self.recorder)
        self._by_code[code] = self._by_rounding[rounding] = symptom
        return symptom


class DriftTables(list[DriftTable]):
    """One table for each report that has asked for precision."""

    def forget(self) -> None:
        for table in self:
            table.forget()

    def cannot_watch(self, gap: Gap, name: str = "") -> None:
        for table in self:
            table.recorder.write(Unwatched(gap, name))
