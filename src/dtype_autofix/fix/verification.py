"""Compares the runs before and after some edits, and tells which of the edits have to be reverted."""

from __future__ import annotations

import enum
import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from dtype_autofix.core.callsites import CallSite
from dtype_autofix.edits.edit import Edit
from dtype_autofix.fix import plan
from dtype_autofix.fix.plan import Choices, Placement
from dtype_autofix.fix.records import CallId, CallReached, FaultId, Seed, TensorSample
from dtype_autofix.fix.runs import RecordedRun

# Of the root mean square. A right edit can move a small bfloat16 model's logits by over 1%.
_ROUNDING_IN_HALF_PRECISION, _ROUNDING_IN_FLOAT32 = 5e-2, 1e-4


class Problem(enum.Enum):
    NEW_ERROR = enum.auto()
    NOT_REACHED = enum.auto()
    FAULT_REMAINS = enum.auto()
    NEW_FAULT = enum.auto()
    NUMBERS_CHANGED = enum.auto()


class Rejection(NamedTuple):
    problem: Problem
    faults: set[FaultId]
    """Those whose edits are to blame."""


class LineMap:
    """Gives a line of the edited source the number that it had before."""

    def __init__(self, added_lines: Mapping[Path, int]) -> None:
        """For each edited file, the number of the line that has been added to it, or 0."""
        self._added_lines = added_lines

    def old_site(self, site: CallSite) -> CallSite:
        return site._replace(line=site.line - (0 < self._added_lines.get(Path(site.file).resolve(), 0) < site.line))

    def old_call(self, call: CallId) -> CallId:
        return call._replace(location=call.location._replace(site=self.old_site(call.site)))

    def old_fault(self, fault: FaultId) -> FaultId:
        return fault._replace(call=self.old_call(fault.call))


class Comparison:
    def __init__(
        self,
        before: RecordedRun,
        after: RecordedRun,
        choices: Choices,
        lines: LineMap,
        can_edit: Callable[[Edit], bool],
    ) -> None:
        self._before, self._after, self._choices, self._lines, self._can_edit = before, after, choices, lines, can_edit
        self._remaining = set(map(lines.old_fault, after.faults))
        self._at_origins = {key for key, each in choices.items() if each.placement is Placement.ORIGIN}
        self._cast_early = self._at_origins | {key for key in choices if before.faults[key].is_before_a_library}
        """The faults whose edits cast earlier than their repairs did, and so may change the numbers."""

    def rejection(self) -> Rejection | None:
        """The first reason to revert some edits, or None if they are all verified."""
        checks = {
            Problem.NEW_ERROR: self._blamed_for_a_new_error,
            Problem.NOT_REACHED: self._not_reached,
            Problem.FAULT_REMAINS: self._without_effect,
            Problem.NEW_FAULT: self._blamed_for_a_new_fault,
            Problem.NUMBERS_CHANGED: self._blamed_for_other_numbers,
        }
        return next((Rejection(problem, faults) for problem, check in checks.items() if (faults := check())), None)

    def has_unverified_numbers(self) -> bool:
        """Whether some edits may have changed numbers that could not be compared."""
        return bool(self._cast_early) and not self._are_comparable()

    def _blamed_for_a_new_error(self) -> set[FaultId]:
        if self._after.kind_of_error in ("", self._before.kind_of_error):
            return set()
        sites = set(map(self._lines.old_site, self._after.error_sites))
        in_its_traceback = {key for key in self._choices if key.call.site in sites}
        return self._at_origins or in_its_traceback or self._cast_early or set(self._choices)

    def _not_reached(self) -> set[FaultId]:
        """A second run may find its input used up, or resume from the first one's checkpoint."""
        old = {each.call.site for each in self._before.records.of_type(CallReached)}
        new = {self._lines.old_site(each.call.site) for each in self._after.records.of_type(CallReached)}
        return {key for key in self._choices if key.call.site in old - new}

    def _without_effect(self) -> set[FaultId]:
        helpful = {edit for key, each in self._choices.items() if key not in self._remaining for edit in each.edits}
        return {key for key, each in self._choices.items() if not each.edits <= helpful}

    def _blamed_for_a_new_fault(self) -> set[FaultId]:
        """Where no other edit is left to try, nothing is blamed, and the new fault gets an edit of its own."""
        if self._before.kind_of_error != self._after.kind_of_error:
            return set()
        sites = {key.call.site for key in self._remaining - self._before.faults.keys()}
        on_its_line = {
            key
            for key, each in self._choices.items()
            if key.call.site in sites
            and plan.at_the_call(self._before.faults[key], Placement(each.placement + 1), self._can_edit)
        }
        return on_its_line or {key for key in self._at_origins if sites and self._before.faults[key].edits}

    def _blamed_for_other_numbers(self) -> set[FaultId]:
        changed = {
            key
            for sample in (self._differing_samples(are_data=False) if self._are_comparable() else ())
            for key, fault in self._before.faults.items()
            if key.call == sample.call and sample.position in fault.positions
        }
        return (changed & self._cast_early or self._cast_early) if changed else set()

    def _are_comparable(self) -> bool:
        """A program may seed itself from the clock."""
        old, new = (set(run.records.of_type(Seed)) for run in (self._before, self._after))
        return old == new and not self._differing_samples(are_data=True)

    def _differing_samples(self, are_data: bool) -> list[TensorSample]:
        old, new = _samples_in(self._before, LineMap({}), are_data), _samples_in(self._after, self._lines, are_data)
        calls = (each for run in (self._before, self._after) for each in run.records.of_type(CallReached))
        tolerance = _ROUNDING_IN_HALF_PRECISION if any(each.involves_half for each in calls) else _ROUNDING_IN_FLOAT32
        return [old[key] for key in old.keys() & new.keys() if not _agree(old[key], new[key], tolerance)]


def _samples_in(run: RecordedRun, lines: LineMap, are_data: bool) -> dict[tuple[CallId, int, int], TensorSample]:
    samples = reversed(run.records.of_type(TensorSample))
    return {(lines.old_call(each.call), each.rank, each.position): each for each in samples if each.is_data is are_data}


def _agree(old: TensorSample, new: TensorSample, tolerance: float) -> bool:
    """Each column is compared by itself, since one of large numbers would hide the ruin of the others."""
    has_same_shape = list(map(len, old.columns)) == list(map(len, new.columns))
    return has_same_shape and all(_is_close(*pair, tolerance) for pair in zip(old.columns, new.columns))


def _is_close(old: Sequence[float], new: Sequence[float], tolerance: float) -> bool:
    errors = [a - b for a, b in zip(old, new) if a != b and not (math.isnan(a) and math.isnan(b))]
    return math.hypot(*errors) <= tolerance * math.hypot(*filter(math.isfinite, old))
