"""What ends up in the file, given the records of each run."""

import pytest

from dtype_autofix.fix import records, rounds
from dtype_autofix.fix.files import SourceFiles
from dtype_autofix.fix.verification import Problem
from support import runs
from support.runs import call, made, repaired, run_of, value

pytestmark = pytest.mark.no_torch


@pytest.fixture
def path(tmp_path, monkeypatch):
    (path := tmp_path.resolve() / "train.py").write_text("x\nx\n")
    monkeypatch.setattr(runs, "FILE", str(path))
    return path


def edit_and_verify(path, first, *later):
    """Returns the problems for which edits were reverted."""
    events, later = [], iter(later)
    rounds.Rounds(first, SourceFiles(path.parent), events.append).edit_and_verify(lambda: next(later))
    assert next(later, None) is None
    return [each.problem for each in events if isinstance(each, rounds.EditsReverted)]


def reached(line):
    return records.CallReached(call(line), False)


def test_an_edit_that_adds_an_import_is_verified_at_its_new_line(path):
    first = run_of(repaired(2))
    (fault,) = first.faults.values()
    fault.edits = fault.relative_edits = {edit._replace(needs_torch=True) for edit in fault.edits}
    assert edit_and_verify(path, first, run_of(reached(3))) == []
    assert path.read_text() == "import torch\nx\nx.float()\n"


def test_an_edit_that_fails_at_the_origin_is_reverted_and_tried_at_the_call(path):
    first = run_of(made(1), repaired(2, value(1)))
    assert edit_and_verify(path, first, run_of(reached(2), status=1), run_of(reached(2))) == [Problem.NEW_ERROR]
    assert path.read_text() == "x\nx.float()\n"


def test_an_interrupted_run_verifies_nothing(path):
    with pytest.raises(KeyboardInterrupt):
        edit_and_verify(path, run_of(repaired(2)), run_of(reached(2), was_interrupted=True))
    assert path.read_text() == "x\nx\n"
