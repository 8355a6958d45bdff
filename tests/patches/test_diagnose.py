"""diagnose names the line where a number went wrong, and leaves the command as it is."""

import json
import signal
import sys
from pathlib import Path

import pytest

from helpers import run

PROGRAMS = Path(__file__).parents[1] / "programs"
FINDINGS = ["overflow", "integers_wrapped", "whole_numbers_rounded", "updates_lost", "dtype_origin"]


def diagnose(*arguments, **variables):
    return run("-m", "dtype_autofix", "diagnose", "--", sys.executable, *arguments, **variables)


@pytest.fixture(scope="module")
def faulty(tmp_path_factory):
    log = tmp_path_factory.mktemp("log")
    done = diagnose(str(PROGRAMS / "wrong_numbers.py"), DTYPE_AUTOFIX_LOG=str(log))
    assert done.returncode == 0, done.stderr
    return done.stderr, log


@pytest.mark.parametrize("finding", FINDINGS)
def test_a_finding_names_its_line_at_once_and_in_the_summary(faulty, finding):
    lines = (PROGRAMS / "wrong_numbers.py").read_text().splitlines()
    (number,) = [number for number, line in enumerate(lines, 1) if line.endswith(f"# {finding}")]
    said = [line for line in faulty[0].splitlines() if f" {finding} at " in line]
    assert len(said) == 2 and all(f"wrong_numbers.py:{number}" in line for line in said), faulty[0]
    assert "Fix by hand" in said[0]


def test_findings_reach_the_report_without_the_sizes(faulty):
    stderr, log = faulty
    report = json.loads(run("-m", "dtype_autofix", "report", str(log), "--json").stdout)
    assert {line["patch"] for line in report["lines"] if line.get("kind") == "finding"} == set(FINDINGS)
    assert "90000" in stderr and "90000" not in str([line.get("message") for line in report["lines"]])


def test_a_healthy_run_keeps_its_bits_and_has_no_findings():
    plain, watched = run(str(PROGRAMS / "healthy_training.py")), diagnose(str(PROGRAMS / "healthy_training.py"))
    assert plain.returncode == 0 and watched.stdout == plain.stdout
    assert watched.stderr.endswith("dtype-autofix: diagnose has no findings.\n"), watched.stderr


def test_an_error_that_stands_keeps_its_advice():
    done = diagnose("-c", "import torch; torch.nn.Embedding(4, 2)(torch.ones(2) / 2)")
    assert done.returncode == 1 and "explain float_token_ids" in done.stderr and "torch.ops" not in done.stderr


@pytest.mark.parametrize("code, status", [("raise SystemExit(7)", 7), ("os.kill(os.getpid(), 15)", -signal.SIGTERM)])
def test_the_command_ends_as_it_would_alone(code, status):
    done = diagnose("-c", f"import os; print('out', flush=True); {code}")
    assert (done.returncode, done.stdout) == (status, "out\n") and "nothing was watched" in done.stderr


def test_a_command_that_does_not_exist():
    done = run("-m", "dtype_autofix", "diagnose", "--", "no-such-command")
    assert done.returncode == 2 and "cannot run 'no-such-command'" in done.stderr
