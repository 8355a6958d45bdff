"""Which edits are kept, given the records of each run."""

import pytest

from dtype_autofix.fix import records, rounds
from dtype_autofix.fix.files import SourceFiles
from dtype_autofix.fix.verification import Problem
from support import runs
from support.runs import call, made, repaired, run_of, value

pytestmark = pytest.mark.no_torch


@pytest.fixture
def path(tmp_path, monkeypatch):
    (path := tmp_path.resolve() / "train.py").write_text("f(x)\nf(x)\n")
    monkeypatch.setattr(runs, "FILE", str(path))
    monkeypatch.setattr(rounds, "Project", lambda files, run: runs.project(can_edit=files.can_edit))
    return path


def verify(path, first, *later):
    """Returns the problems for which edits were dropped, the verified text and the rounds."""
    events, later, files = [], iter(later), SourceFiles(path.parent)
    (attempt := rounds.Rounds(first, files, events.append)).verify(lambda texts, functions: next(later))
    assert next(later, None) is None and path.read_text() == "f(x)\nf(x)\n"
    return (
        [each.problem for each in events if isinstance(each, rounds.EditsDropped)],
        files.texts[path].decode(),
        attempt,
    )


def reached(line):
    return records.CallReached(call(line), False)


def test_an_edit_that_adds_an_import_is_verified_at_its_new_line(path):
    (fault,) = (first := run_of(repaired(2))).faults.values()
    fault.options = [each._replace(edits=(each.edits[0]._replace(needs_torch=True),)) for each in fault.options]
    assert verify(path, first, run_of(reached(3)))[:2] == ([], "import torch\nf(x)\nf(x.float())\n")


def test_an_edit_that_fails_at_the_origin_is_dropped_and_tried_at_the_call(path):
    first, later = run_of(made(1), repaired(2, value(1))), [run_of(reached(2), status=1), run_of(reached(2))]
    assert verify(path, first, *later)[:2] == ([Problem.NEW_ERROR], "f(x)\nf(x.float())\n")


def test_a_fault_without_an_edit_that_the_rerun_does_not_reach_is_kept(path):
    first = run_of(repaired(1), repaired(2), records.EditsRuledOut(call(1), records.Obstacle.LOST_WRITE))
    assert verify(path, first, run_of(reached(2)))[2].source.faults_not_reached == (first.faults[runs.fault(1)],)
