"""Writes edits and runs the command again, until it needs no repair or the runs are used up."""

from __future__ import annotations

import functools
from collections.abc import Callable
from pathlib import Path

from dtype_autofix.fix import choice, runs
from dtype_autofix.fix.choice import Choice, Way
from dtype_autofix.fix.runs import Name, Run
from dtype_autofix.fix.sources import Sources
from dtype_autofix.fix.verdicts import Comparison

MOST_RUNS = 5
_UNREPEATABLE = "could not compare the numbers, since the program's own data or seeds differ from run to run."


def planned(
    run: Run, sources: Sources, first_ways: dict[Name, Way]
) -> tuple[dict[Name, Choice], dict[Path, tuple[bytes, int]]]:
    """The choices, and the texts that they make. A file that turns out not to fit is left out of the next try."""
    while True:
        choices = choice.choose(run, first_ways, sources.can_edit)
        unfit = len(sources.left_alone)
        texts = sources.edited({edit for each in choices.values() for edit in each.edits})
        if len(sources.left_alone) == unfit:
            return choices, texts


class Proof:
    def __init__(self, first: Run, sources: Sources, say: Callable[[str], None]) -> None:
        self.run, self._sources, self._say = first, sources, say
        """The run of the source as it now stands."""

    def carry_out(self, run_again: Callable[[], Run]) -> None:
        """Whatever ends this, the files hold only edits that a run has proved."""
        first_ways: dict[Name, Way] = {}
        for number in range(2, MOST_RUNS + 1):
            choices, texts = planned(self.run, self._sources, first_ways)
            if not texts:
                return
            proven = {path: self._sources.texts[path] for path in texts}
            try:
                self._sources.write({path: text for path, (text, _) in texts.items()})
                self._say(f"has written its edits, and starts run {number}.")
                if (after := run_again()).was_interrupted:
                    raise KeyboardInterrupt
                renumber = functools.partial(_line_before, {path: line for path, (_, line) in texts.items()})
                comparison = Comparison(self.run, after, choices, renumber, self._sources.can_edit)
                if objection := comparison.objection():
                    self._say(f"takes back an edit that {objection.reason.rstrip('.')}.")
                    first_ways.update(_next_ways(choices, objection.faults))
                else:
                    if comparison.needs_the_same_numbers() and not comparison.is_repeatable():
                        self._say(_UNREPEATABLE)
                    self.run, proven, first_ways = after, {}, _carried_over(first_ways, after, renumber)
            finally:
                self._sources.write(proven)


def _line_before(imports: dict[Path, int], file: str, line: int) -> int:
    return line - (0 < imports.get(Path(file).resolve(), 0) < line)


def _next_ways(choices: dict[Name, Choice], blamed: set[Name]) -> dict[Name, Way]:
    """An edit is taken back for every fault that it served."""
    edits = {edit for name in blamed for edit in choices[name].edits}
    return {name: Way(each.way + 1) for name, each in choices.items() if name in blamed or each.edits <= edits}


def _carried_over(first_ways: dict[Name, Way], after: Run, renumber: runs.Renumber) -> dict[Name, Way]:
    earlier = {name: runs.renamed(name, renumber) for name in after.faults}
    return {name: first_ways[old] for name, old in earlier.items() if old in first_ways}
