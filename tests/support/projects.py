"""Runs `fix` and the programs that it edits."""

import re
import sys

import pytest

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
