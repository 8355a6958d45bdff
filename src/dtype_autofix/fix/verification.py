"""Compares the runs before and after some edits, and tells which of the edits have to be dropped."""

from __future__ import annotations

import enum
import functools
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from dtype_autofix.core.callsites import CallSite
from dtype_autofix.fix import plan
from dtype_autofix.fix.plan import Choices, Placement
from dtype_autofix.fix.project.safety import Project
from dtype_autofix.fix.records import CallId, CallReached, FaultId, TensorSample
from dtype_autofix.fix.runs import RecordedRun

# Of the root mean square. A right edit can move a small bfloat16 model's logits by over 1%.
_ROUNDING_IN_HALF_PRECISION, _ROUNDING_IN_FLOAT32 = 5e-2, 1e-4


class Problem(enum.Enum):
    NEW_ERROR = enum.auto()
    NOT_REACHED = enum.auto()
    FAULT_REMAINS = enum.auto()
    NEW_FAULT = enum.auto()
    OTHER_NUMBERS = enum.auto()


class Rejection(NamedTuple):
    problem: Problem
    faults: set[FaultId]
    """Those whose edits are to blame."""


class LineMap:
    """Gives a line of the edited source the number that it had before one round of edits, or before several."""

    def __init__(self, *rounds: Mapping[Path, Sequence[int]]) -> None:
        """Each round has the `added_lines` of each edited file. The latest comes last."""
        self.rounds = rounds
        self._path_of = functools.cache(lambda file: Path(file).resolve())

    def old_site(self, site: CallSite) -> CallSite:
        line = site.line
        for added in reversed(self.rounds):
            line -= sum(old + number < line for number, old in enumerate(added.get(self._path_of(site.file), ())))
        return site._replace(line=line)

    def old_call(self, call: CallId) -> CallId:
        return call._replace(location=call.location._replace(site=self.old_site(call.site)))

    def old_fault(self, fault: FaultId) -> FaultId:
        return fault._replace(call=self.old_call(fault.call))


class Comparison:
    def __init__(
        self, before: RecordedRun, after: RecordedRun, choices: Choices, lines: LineMap, project: Project
    ) -> None:
        self._before, self._after, self._choices, self._lines, self._project = before, after, choices, lines, project
        self._remaining = set(map(lines.old_fault, after.faults))
        self._moved = {key for key, each in choices.items() if each.placement < Placement.CALL}
        self._cast_early = {key for key, each in choices.items() if each.casts_early}

    def rejection(self) -> Rejection | None:
        """The first reason to drop some edits, or None if they are all verified."""
        checks = {
            Problem.NEW_ERROR: self._blamed_for_a_new_error,
            Problem.NOT_REACHED: lambda: self.faults_not_reached() & self._choices.keys(),
            Problem.FAULT_REMAINS: self._without_effect,
            Problem.NEW_FAULT: self._blamed_for_a_new_fault,
            Problem.OTHER_NUMBERS: self._unverified_with_other_numbers,
        }
        return next((Rejection(problem, faults) for problem, check in checks.items() if (faults := check())), None)

    def faults_not_reached(self) -> set[FaultId]:
        """The second run has not shown that these are gone, since it has not made their calls."""
        reached = [self._lines.old_call(each.call) for each in self._after.records.of_type(CallReached)]
        calls = {(call.site, function) for call in reached for function in (call.function, "")}
        return {
            key
            for key in self._before.faults.keys() - self._remaining
            if (key.call.site, key.call.function) not in calls
        }

    def have_other_numbers(self) -> bool:
        """Compare what leaves torch and what the edited calls give, up to the first update of the weights."""
        old = {(each.call, each.place): each for each in self._before.records.of_type(TensorSample)}
        calls = (each for run in (self._before, self._after) for each in run.records.of_type(CallReached))
        tolerance = _ROUNDING_IN_HALF_PRECISION if any(each.involves_half for each in calls) else _ROUNDING_IN_FLOAT32
        pairs = (
            (old.get((self._lines.old_call(each.call), each.place)), each)
            for each in self._after.records.of_type(TensorSample)
        )
        return any(earlier and not _agree(earlier, later, tolerance) for earlier, later in pairs)

    def _blamed_for_a_new_error(self) -> set[FaultId]:
        if self._after.kind_of_error in ("", self._before.kind_of_error) and not self._after.has_a_dead_process:
            return set()
        sites = set(map(self._lines.old_site, self._after.error_sites))
        in_its_traceback = {key for key in self._choices if key.call.site in sites}
        return self._moved or in_its_traceback or self._cast_early or set(self._choices)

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
            and plan.at_the_call(self._before.faults[key], Placement(each.placement + 1), self._project)
        }
        return on_its_line or {key for key in self._moved if sites and self._before.faults[key].options}

    def _unverified_with_other_numbers(self) -> set[FaultId]:
        """Two runs may differ by themselves. A guarded edit has been compared with its repair within the first run."""
        unguarded = {key for key, each in self._choices.items() if each.placement is Placement.CALL}
        suspects = self._moved or self._cast_early | unguarded
        return suspects if suspects and self.have_other_numbers() else set()


def _agree(old: TensorSample, new: TensorSample, tolerance: float) -> bool:
    """Each column is compared by itself, since one of large numbers would hide the ruin of the others."""
    has_same_shape = list(map(len, old.columns)) == list(map(len, new.columns))
    return has_same_shape and all(_is_close(*pair, tolerance) for pair in zip(old.columns, new.columns))


def _is_close(old: Sequence[float], new: Sequence[float], tolerance: float) -> bool:
    errors = [a - b for a, b in zip(old, new) if a != b and not (math.isnan(a) and math.isnan(b))]
    return math.hypot(*errors) <= tolerance * math.hypot(*filter(math.isfinite, old))
