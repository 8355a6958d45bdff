"""What one run of the command has recorded, merged over its processes."""

from __future__ import annotations

import re
from collections import defaultdict
from dataclasses import dataclass, field

from dtype_autofix.core.events import Fault
from dtype_autofix.edits.edit import Edit
from dtype_autofix.fix import records
from dtype_autofix.fix.records import CandidateEdit, FaultId, ValueId
from dtype_autofix.recording.records import WatchStarted
from dtype_autofix.recording.sinks import Records


@dataclass
class RepairedFault:
    """All that is known of one repair at one call. records.py explains the fields."""

    notice: Fault
    count: int
    edits: set[Edit] = field(default_factory=set)
    relative_edits: set[Edit] = field(default_factory=set)
    is_before_a_library: bool = False
    odd_values: set[ValueId | None] = field(default_factory=set)
    wanted_dtypes: set[str | None] = field(default_factory=set)
    positions: set[int] = field(default_factory=set)
    has_too_wide_operands: bool = False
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
        self.values, self.faults = _values_in(recorded), _faults_in(recorded)
        # Once a rank has failed, the others and their launcher fail too.
        errors = [each for each in recorded.of_type(records.UncaughtError) if status or each.is_of_a_thread]
        first = min(errors, key=lambda each: each.time, default=None)
        self.error = first.summary if first else f"exit status {status}" if status else ""
        self.kind_of_error = re.sub(r"\d+", "", self.error) if first else self.error
        """Lines, sizes and addresses in a message may differ between runs."""
        self.error_sites = first.sites if first else ()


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
    for at_the_call in recorded.of_type(records.EditsAtTheCall):
        if fault := faults.get(at_the_call.fault):
            (fault.relative_edits if at_the_call.is_relative else fault.edits).update(at_the_call.edits)
            fault.is_before_a_library |= at_the_call.is_before_a_library
    for operands in recorded.of_type(records.OddOperands):
        if fault := faults.get(operands.fault):
            fault.odd_values.update(operands.values)
            fault.wanted_dtypes.add(operands.wanted_dtype)
            fault.positions.update(operands.positions)
            fault.has_too_wide_operands |= operands.are_too_wide
    for key, classes in recorded.of_type(records.RunningModels):
        if fault := faults.get(key):
            fault.models.update(classes)
    return faults
