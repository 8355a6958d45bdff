"""Runs `fix` and the programs that it edits."""

import re
import runpy
import sys
from unittest import mock

import pytest

from dtype_autofix.fix.files import SourceFiles
from dtype_autofix.fix.records import LinesRan, TracingFailed
from dtype_autofix.fix.rounds import Rounds
from dtype_autofix.fix.runs import RecordedRun
from dtype_autofix.recording.sinks import Records
from helpers import ROOT, passes, run


def fix(folder, *command, write=True, **variables):
    command = command or ["train.py"]
    return run(
        "-m", "dtype_autofix", "fix", *["--write"] * write, "--", sys.executable, *command, cwd=folder, **variables
    )


def summary_of(done):
    return "\n".join(line for line in done.stderr.splitlines() if line.startswith("dtype-autofix: fix"))


def copy_of(program, folder):
    (path := folder / "train.py").write_text((ROOT / "tests/fix/trace" / f"script_edits_{program}.py").read_text())
    return path


def results_in(text):
    """Each line's dtype and number, which may differ by that dtype's rounding."""
    pairs = re.findall(r"^RESULT (\S+) (\S+)", text, re.MULTILINE)
    assert pairs
    return [(dtype, pytest.approx(float(number), rel=2e-2 if "16" in dtype else 1e-5)) for dtype, number in pairs]


def assert_freed(path, repaired_output):
    done = passes(run(path, DTYPE_AUTOFIX="off"))
    got = [(dtype, float(number)) for dtype, number in re.findall(r"^RESULT (\S+) (\S+)", done.stdout, re.MULTILINE)]
    assert got == results_in(repaired_output)[: len(got)] and got


def assert_as_the_comments_say(original, edited):
    for old, new in zip(original.splitlines(), edited.splitlines()):
        code, _, wanted = new.partition("  # ")
        assert (new != old and wanted in code) if wanted and not wanted.endswith("here.") else new == old, new


def traced(path, *arguments):
    """Run a script under a session of `fix` in this process."""
    from dtype_autofix.fix.trace import tracer

    session = tracer.start((records := []).append)
    try:
        with mock.patch("sys.argv", [str(path), *arguments]):
            runpy.run_path(str(path), run_name="__main__")
    finally:
        session.close()
    for number, record in enumerate(records):  # The test is no caller of the program's.
        if isinstance(record, LinesRan):
            records[number] = LinesRan(tuple(each for each in record.sites if each.file == str(path)))
    return RecordedRun(Records(records))


def edited_in_process(path, code, *arguments):
    """The text that `fix` would try first for this script."""
    path.write_text(code)
    files = SourceFiles(path.parent)
    run = traced(path, *arguments)
    assert run.faults and not run.records.of_type(TracingFailed)
    _, edited = Rounds(run, files, print).plan_edits()
    return edited[path].text.decode() if edited else code
