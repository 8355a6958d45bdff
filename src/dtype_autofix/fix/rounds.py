"""Tries edits in reruns, until the program needs no repair or the runs are used up. It writes no file of the user's."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import NamedTuple, Union

from dtype_autofix.fix import plan
from dtype_autofix.fix.files import SourceFiles
from dtype_autofix.fix.plan import Choices, Placement
from dtype_autofix.fix.project.safety import Project
from dtype_autofix.fix.records import FaultId
from dtype_autofix.fix.runs import RecordedRun, RepairedFault
from dtype_autofix.fix.splicing import EditedSource
from dtype_autofix.fix.verification import Comparison, LineMap, Problem

MOST_RUNS = 5
Rerun = Callable[[Mapping[Path, bytes], Collection[str]], RecordedRun]
"""Runs the command with these texts of some files, and samples the results of these functions of torch."""


class RunStarts(NamedTuple):
    number: int


class EditsDropped(NamedTuple):
    problem: Problem
    error: str


class RunsDiffer(NamedTuple):
    """The numbers of two runs differ, with edits that cannot have moved them."""


Progress = Union[RunStarts, EditsDropped, RunsDiffer]


class Rounds:
    def __init__(self, first: RecordedRun, files: SourceFiles, on_progress: Callable[[Progress], None]) -> None:
        self._files, self._on_progress = files, on_progress
        self._next_to_try: dict[FaultId, Placement] = {}
        self.run, self.project = first, Project(files, first)
        """Those of the source with the edits that have been verified."""
        self.faults_not_reached: list[RepairedFault] = []
        """They had no edit, and a later run did not get to them."""

    def plan_edits(self) -> tuple[Choices, dict[Path, EditedSource]]:
        """Choose edits, and make the texts that they give. A file that turns out not to fit is left out."""
        while True:
            choices, skipped = plan.choose(self.run, self._next_to_try, self.project), len(self._files.skipped)
            edited = self._files.with_edits({edit for each in choices.values() for edit in each.edits})
            if len(self._files.skipped) == skipped:
                return choices, edited

    def verify(self, rerun: Rerun) -> None:
        """Leave the texts with the verified edits in the files' `texts`."""
        for number in range(2, MOST_RUNS + 1):
            choices, edited = self.plan_edits()
            if not edited:
                return
            texts = {path: each.text for path, each in edited.items()}
            self._on_progress(RunStarts(number))
            after = rerun({**self._files.changed(), **texts}, {key.call.function for key in choices})
            lines = LineMap({path: each.added_line for path, each in edited.items()})
            comparison = Comparison(self.run, after, choices, lines, self.project)
            if rejection := comparison.rejection():
                self._on_progress(EditsDropped(rejection.problem, after.error or "a process died"))
                self._next_to_try.update(_later_placements(choices, rejection.faults))
                continue
            if comparison.have_other_numbers():
                self._on_progress(RunsDiffer())
            self.faults_not_reached += [self.run.faults[key] for key in comparison.faults_not_reached()]
            self._files.texts.update(texts)
            tried = self._next_to_try
            self._next_to_try = {key: tried[old] for key in after.faults if (old := lines.old_fault(key)) in tried}
            self.run, self.project = after, Project(self._files, after)


def _later_placements(choices: Choices, blamed: set[FaultId]) -> dict[FaultId, Placement]:
    """An edit is dropped for every fault that it served."""
    edits = {edit for key in blamed for edit in choices[key].edits}
    return {key: Placement(each.placement + 1) for key, each in choices.items() if key in blamed or each.edits <= edits}
