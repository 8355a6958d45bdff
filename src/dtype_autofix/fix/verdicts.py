"""Compares the runs before and after some edits, and tells which of the edits have to be taken back."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from dtype_autofix.edits.edit import Edit
from dtype_autofix.fix import choice, runs
from dtype_autofix.fix.choice import Choice, Way
from dtype_autofix.fix.runs import Name, Renumber, Run

# Of the root mean square. A right edit can move a small bfloat16 model's logits by over 1%.
_ROUNDING_IN_HALF_PRECISION, _ROUNDING_IN_FLOAT32 = 5e-2, 1e-4


class Objection(NamedTuple):
    faults: set[Name]
    """Those whose edits are to blame."""
    reason: str


class Comparison:
    def __init__(
        self, before: Run, after: Run, choices: dict[Name, Choice], renumber: Renumber, can_edit: Callable[[Edit], bool]
    ) -> None:
        """`renumber` gives the line that a line of the edited source had before."""
        self._before, self._after, self._choices, self._renumber = before, after, choices, renumber
        self._can_edit = can_edit
        self._left = {runs.renamed(name, renumber) for name in after.faults}
        self._moved = {name for name, each in choices.items() if each.way is Way.ORIGIN}
        self._early = self._moved | {name for name in choices if before.faults[name].is_early}

    def objection(self) -> Objection | None:
        checks = self._new_error, self._lines_not_run, self._faults_in_place, self._new_faults, self._other_numbers
        return next((objection for check in checks if (objection := check()).faults), None)

    def _new_error(self) -> Objection:
        old, new = self._before.kind_of_error, self._after.kind_of_error
        lines = {(file, self._renumber(file, line)) for file, line in self._after.error_places}
        on_its_way = {name for name in self._choices if name[:2] in lines}
        blamed = self._moved or on_its_way or self._early or set(self._choices)
        return Objection(blamed if new and new != old else set(), f"brought a new error, {self._after.error}")

    def _lines_not_run(self) -> Objection:
        """A second run may find its input used up, or resume from the first one's checkpoint."""
        old = {(each["file"], each["line"]) for each in self._before.by_kind["line"]}
        new = {(each["file"], self._renumber(each["file"], each["line"])) for each in self._after.by_kind["line"]}
        return Objection({name for name in self._choices if name[:2] in old - new}, "this run did not reach")

    def _faults_in_place(self) -> Objection:
        helpful = {edit for name, each in self._choices.items() if name not in self._left for edit in each.edits}
        useless = {name for name, each in self._choices.items() if not each.edits <= helpful}
        return Objection(useless, "left a fault in place")

    def _new_faults(self) -> Objection:
        """Where no other edit is left to try, the new fault gets one of its own."""
        ends_alike = self._before.kind_of_error == self._after.kind_of_error
        new = self._left - self._before.faults.keys() if ends_alike else set()
        shared = {
            name
            for name, each in self._choices.items()
            if any(name[:2] == other[:2] for other in new)
            and choice.at_the_call(self._before.faults[name], Way(each.way + 1), self._can_edit)
        }
        with_another = {name for name in self._moved if self._before.faults[name].edits} if new else set()
        return Objection(shared or with_another, "brought a new fault")

    def _other_numbers(self) -> Objection:
        changed = {
            name
            for (place, _, position) in (self._differing(are_sources=False) if self.is_repeatable() else ())
            for name, fault in self._before.faults.items()
            if runs.place_of(name) == place and position in fault.positions
        }
        return Objection((changed & self._early or self._early) if changed else set(), "changed the numbers")

    def is_repeatable(self) -> bool:
        """A program may seed itself from the clock."""
        seeds = [{(each["rank"], each["seed"]) for each in run.by_kind["seed"]} for run in (self._before, self._after)]
        return seeds[0] == seeds[1] and not self._differing(are_sources=True)

    def needs_the_same_numbers(self) -> bool:
        return bool(self._early)

    def _differing(self, are_sources: bool) -> list[Any]:
        old, new = self._before.digests(are_sources), self._after.digests(are_sources, self._renumber)
        is_rough = self._before.by_kind["half precision"] or self._after.by_kind["half precision"]
        tolerance = _ROUNDING_IN_HALF_PRECISION if is_rough else _ROUNDING_IN_FLOAT32
        return [key for key in old.keys() & new.keys() if not _are_close(old[key], new[key], tolerance)]


def _are_close(old: list[float], new: list[float], tolerance: float) -> bool:
    errors = [a - b for a, b in zip(old, new) if a != b and not (math.isnan(a) and math.isnan(b))]
    return len(old) == len(new) and math.hypot(*errors) <= tolerance * math.hypot(*filter(math.isfinite, old))
