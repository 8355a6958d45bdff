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


class Source(NamedTuple):
    """The project with some edits, and a run of it."""

    run: RecordedRun
    texts: dict[Path, bytes]
    """Those of the files that have edits."""
    lines: LineMap
    """It leads back to the files as the user has them."""
    faults_not_reached: tuple[RepairedFault, ...] = ()
    """They had no edit, and a later run did not get to them."""


class Rounds:
    def __init__(
        self,
        first: RecordedRun,
        files: SourceFiles,
        on_progress: Callable[[Progress], None],
        most_runs: int = MOST_RUNS,
    ) -> None:
        self.files, self._on_progress, self._most_runs, self._runs = files, on_progress, most_runs, 1
        self.go_on_from(Source(first, {}, LineMap()))

    def go_on_from(self, source: Source) -> None:
        self.source, self.run, self.project = source, source.run, Project(self.files, source.run)
        self._next_to_try: dict[FaultId, Placement] = {}
        self.files.texts.update({**self.files.originals, **source.texts})

    @property
    def has_runs_left(self) -> bool:
        return self._runs < self._most_runs

    def plan_edits(self) -> tuple[Choices, dict[Path, EditedSource]]:
        """Choose edits, and make the texts that they give. A file that turns out not to fit is left out."""
        while True:
            choices, skipped = plan.choose(self.run, self._next_to_try, self.project), len(self.files.skipped)
            edited = self.files.with_edits({edit for each in choices.values() for edit in each.edits})
            if len(self.files.skipped) == skipped:
                return choices, edited

    def run_with(self, edited: Mapping[Path, EditedSource], rerun: Rerun, functions: Collection[str] = ()) -> Source:
        """Run the present source with further edits."""
        self._runs += 1
        self._on_progress(RunStarts(self._runs))
        texts = {**self.source.texts, **{path: each.text for path, each in edited.items()}}
        lines = LineMap(*self.source.lines.rounds, {path: each.added_lines for path, each in edited.items()})
        return Source(rerun(texts, functions), texts, lines, self.source.faults_not_reached)

    def verify(self, rerun: Rerun) -> None:
        """Go on to the source with all the edits for repairs that reruns verify."""
        while self.has_runs_left:
            choices, edited = self.plan_edits()
            if not edited:
                return
            after = self.run_with(edited, rerun, {key.call.function for key in choices})
            lines = LineMap(after.lines.rounds[-1])
            comparison = Comparison(self.run, after.run, choices, lines, self.project)
            if rejection := comparison.rejection():
                self._on_progress(EditsDropped(rejection.problem, after.run.error or "a process died"))
                self._next_to_try.update(_later_placements(choices, rejection.faults))
                continue
            if comparison.have_other_numbers():
                self._on_progress(RunsDiffer())
            not_reached, tried = [self.run.faults[key] for key in comparison.faults_not_reached()], self._next_to_try
            self.go_on_from(after._replace(faults_not_reached=(*after.faults_not_reached, *not_reached)))
            self._next_to_try = {key: tried[old] for key in self.run.faults if (old := lines.old_fault(key)) in tried}


def _later_placements(choices: Choices, blamed: set[FaultId]) -> dict[FaultId, Placement]:
    """An edit is dropped for every fault that it served."""
    edits = {edit for key in blamed for edit in choices[key].edits}
    return {key: Placement(each.placement + 1) for key, each in choices.items() if key in blamed or each.edits <= edits}
