"""Writes edits and runs the command again, until it needs no repair or the runs are used up."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, Union

from dtype_autofix.fix import plan
from dtype_autofix.fix.files import SourceFiles
from dtype_autofix.fix.plan import Choices, Placement
from dtype_autofix.fix.records import FaultId
from dtype_autofix.fix.runs import RecordedRun
from dtype_autofix.fix.splicing import EditedSource
from dtype_autofix.fix.verification import Comparison, LineMap, Problem

MOST_RUNS = 5


class RunStarts(NamedTuple):
    number: int


class EditsReverted(NamedTuple):
    problem: Problem
    error: str


class NumbersNotCompared(NamedTuple):
    """The program's own data or seeds differ from run to run."""


Progress = Union[RunStarts, EditsReverted, NumbersNotCompared]


def plan_edits(
    run: RecordedRun, files: SourceFiles, next_to_try: dict[FaultId, Placement]
) -> tuple[Choices, dict[Path, EditedSource]]:
    """Choose edits, and make the texts that they give. A file that turns out not to fit is left out of the next try."""
    while True:
        choices, skipped = plan.choose(run, next_to_try, files.can_edit), len(files.skipped)
        edited = files.with_edits({edit for each in choices.values() for edit in each.edits})
        if len(files.skipped) == skipped:
            return choices, edited


class Rounds:
    def __init__(self, first: RecordedRun, files: SourceFiles, on_progress: Callable[[Progress], None]) -> None:
        self._files, self._on_progress = files, on_progress
        self.run = first
        """The run of the source as it now stands."""

    def edit_and_verify(self, run_again: Callable[[], RecordedRun]) -> None:
        """However this ends, the files hold only edits that a run has verified."""
        next_to_try: dict[FaultId, Placement] = {}
        for number in range(2, MOST_RUNS + 1):
            choices, edited = plan_edits(self.run, self._files, next_to_try)
            if not edited:
                return
            to_restore = {path: self._files.texts[path] for path in edited}
            try:
                self._files.write({path: each.text for path, each in edited.items()})
                self._on_progress(RunStarts(number))
                if (after := run_again()).was_interrupted:
                    raise KeyboardInterrupt
                lines = LineMap({path: each.added_line for path, each in edited.items()})
                comparison = Comparison(self.run, after, choices, lines, self._files.can_edit)
                if rejection := comparison.rejection():
                    self._on_progress(EditsReverted(rejection.problem, after.error))
                    next_to_try.update(_later_placements(choices, rejection.faults))
                    continue
                if comparison.has_unverified_numbers():
                    self._on_progress(NumbersNotCompared())
                self.run, to_restore = after, {}
                next_to_try = {
                    key: next_to_try[old] for key in after.faults if (old := lines.old_fault(key)) in next_to_try
                }
            finally:
                self._files.write(to_restore)


def _later_placements(choices: Choices, blamed: set[FaultId]) -> dict[FaultId, Placement]:
    """An edit is reverted for every fault that it served."""
    edits = {edit for key in blamed for edit in choices[key].edits}
    return {key: Placement(each.placement + 1) for key, each in choices.items() if key in blamed or each.edits <= edits}
