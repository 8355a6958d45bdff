"""What one run of the command has recorded, merged over its processes."""

from __future__ import annotations

import re
from collections import defaultdict
from dataclasses import dataclass, field

from dtype_autofix.core.events import Fault
from dtype_autofix.fix import records
from dtype_autofix.fix.records import CandidateEdit, FaultId, Obstacle, ProcessEnded, ProcessStarted, ValueId
from dtype_autofix.recording.records import RecordsLost, Stopped, WatchStarted
from dtype_autofix.recording.sinks import Records


@dataclass
class RepairedFault:
    """All that is known of one repair at one call. records.py explains the fields."""

    notice: Fault
    count: int
    options: list[records.EditsAtTheCall] = field(default_factory=list)
    obstacle: Obstacle | None = None
    odd_values: set[ValueId | None] = field(default_factory=set)
    wanted_dtypes: set[str | None] = field(default_factory=set)
    has_too_wide_operands: bool = False
    widened_results: set[records.WidenedResult] = field(default_factory=set)
    models: set[str] = field(default_factory=set)


@dataclass
class RecordedValue:
    parents: set[ValueId | None] = field(default_factory=set)
    candidates: list[CandidateEdit] = field(default_factory=list)
    ruled_out: set[str] = field(default_factory=set)
    casts_that_end: set[tuple[ValueId | None, str]] = field(default_factory=set)
    """Each is a parent, with a dtype that it can take and that this value would not take from it."""
    count: int = 1


class RecordedRun:
    def __init__(self, recorded: Records, status: int = 0, was_interrupted: bool = False) -> None:
        self.records, self.was_interrupted = recorded, was_interrupted
        self.was_watched = bool(recorded.of_type(WatchStarted))
        self.has_lost_records = bool(recorded.of_type(RecordsLost))
        self.values, self.faults = _values_in(recorded), _faults_in(recorded)
        self.stop = next(iter(recorded.of_type(Stopped)), None)
        self.unrepaired_calls = set(recorded.of_type(records.UnrepairedCall))
        # Once a rank has failed, the others and their launcher fail too.
        errors = [each for each in recorded.of_type(records.UncaughtError) if status or not each.may_be_handled]
        first = min(errors, key=lambda each: each.time, default=None)
        self.error = first.summary if first else f"exit status {status}" if status else ""
        self.kind_of_error = re.sub(r"\d+", "", self.error) if first else self.error
        """Lines, sizes and addresses in a message may differ between runs."""
        self.error_sites = first.sites if first else ()
        started, ended = ({pid for (pid,) in recorded.of_type(each)} for each in (ProcessStarted, ProcessEnded))
        self.has_a_dead_process = bool(started - ended) and not first
        if any("read-only" in each.summary for each in errors):
            for fault in (each for key, each in self.faults.items() if key.call.function in records.GIVE_AN_ARRAY):
                fault.obstacle = Obstacle.LOST_WRITE

    @property
    def is_complete(self) -> bool:
        """Whether the records show all that ran, up to the program's end or to its error."""
        return self.was_watched and not (self.was_interrupted or self.has_lost_records or self.has_a_dead_process)


def _values_in(recorded: Records) -> dict[ValueId, RecordedValue]:
    values: defaultdict[ValueId, RecordedValue] = defaultdict(RecordedValue)
    for value, parent in recorded.of_type(records.Parent):
        values[value].parents.add(parent)
    for candidate in recorded.of_type(CandidateEdit):
        values[candidate.value].candidates.append(candidate)
    for value, parent, dtype in recorded.of_type(records.CastEnds):
        values[value].casts_that_end.add((parent, dtype))
    for value, dtype in recorded.of_type(records.DtypeRuledOut):
        values[value].ruled_out.add(dtype)
    for key, count in recorded.counts().items():
        if key in values:
            values[key].count = count
    return dict(values)


def _faults_in(recorded: Records) -> dict[FaultId, RepairedFault]:
    counts = recorded.counts()
    faults = {key: RepairedFault(notice, counts[key] or 1) for key, notice in recorded.of_type(records.FaultAnnounced)}
    for option in recorded.of_type(records.EditsAtTheCall):
        if fault := faults.get(option.fault):
            fault.options.append(option)
    for call, obstacle in recorded.of_type(records.EditsRuledOut):
        for fault in (each for key, each in faults.items() if key.call == call):
            fault.obstacle = obstacle
    for operands in recorded.of_type(records.OddOperands):
        if fault := faults.get(operands.fault):
            fault.odd_values.update(operands.values)
            fault.wanted_dtypes.add(operands.wanted_dtype)
            fault.has_too_wide_operands |= operands.are_too_wide
    for result in recorded.of_type(records.WidenedResult):
        if fault := faults.get(result.fault):
            fault.widened_results.add(result)
    for key, classes in recorded.of_type(records.RunningModels):
        if fault := faults.get(key):
            fault.models.update(classes)
    return faults
