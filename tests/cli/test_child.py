"""A watched command gets its signals, and ends, as it would alone. A mistake is refused before it starts."""

import json
import os
import signal
import subprocess
import sys

import pytest

from helpers import run
from support.findings import diagnose_command

pytestmark = pytest.mark.no_torch

DIAGNOSE = [sys.executable, "-m", "dtype_autofix", "diagnose", "--"]
COUNT_SIGNALS = """
import signal, sys, time
got = []
signal.signal(int(sys.argv[1]), lambda *_: got.append(1))
time.sleep(0.5)
print("ready", flush=True)
while not got:
    time.sleep(0.01)
time.sleep(0.5)
sys.exit(10 + len(got))
"""


@pytest.mark.parametrize("code, status", [("raise SystemExit(7)", 7), ("os.kill(os.getpid(), 15)", -signal.SIGTERM)])
def test_the_command_ends_as_it_would_alone(code, status):
    done = diagnose_command("-c", f"import os; print('out', flush=True); {code}")
    assert (done.returncode, done.stdout) == (status, "out\n") and "nothing was watched" in done.stderr


@pytest.mark.parametrize("send", [os.kill, os.killpg])
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_arrives_once(send, number):
    previous = signal.signal(number, signal.SIG_DFL)  # A job in the background hands on an ignored SIGINT.
    command = [*DIAGNOSE, sys.executable, "-c", COUNT_SIGNALS, str(number.value)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True) as process:
        signal.signal(number, previous)
        process.stdout.readline()
        send(process.pid, number)
        assert process.wait(30) == 11


@pytest.mark.parametrize("redirection", ["2>&-", "2>/dev/full"])
def test_a_stderr_that_takes_nothing(redirection):
    done = subprocess.run(f"{' '.join(DIAGNOSE)} true {redirection}", shell=True, stdout=subprocess.PIPE)
    assert (done.returncode, done.stdout) == (0, b"")


def test_a_command_that_does_not_exist():
    done = run("-m", "dtype_autofix", "diagnose", "--", "no-such-command")
    assert done.returncode == 2 and "cannot run 'no-such-command'" in done.stderr


@pytest.mark.parametrize(("arguments", "said"), [([], "give the command"), (["train.py"], "python train.py")])
@pytest.mark.parametrize("name", ["fix", "diagnose"])
def test_a_mistake_in_the_arguments(name, arguments, said, tmp_path):
    (tmp_path / "train.py").touch()
    done = run("-m", "dtype_autofix", name, *arguments, cwd=tmp_path)
    assert done.returncode == 2 and said in done.stderr


@pytest.mark.parametrize(
    "name, said",
    [("missing/out.json", "No such file"), ("folder.json", "Is a directory"), ("train.py", "end in .html or .json")],
)
def test_a_report_that_cannot_be_written_is_refused_before_the_command_runs(name, said, tmp_path):
    (tmp_path / "folder.json").mkdir()
    done = diagnose_command("-c", "print('ran')", flags=["--output", name], cwd=tmp_path)
    assert (done.returncode, done.stdout) == (2, "") and said in done.stderr and os.listdir(tmp_path) == ["folder.json"]


def test_an_older_report_stays_until_the_new_one_is_ready(tmp_path):
    (path := tmp_path / "out.json").write_text("older")
    done = diagnose_command("-c", "print(open('out.json').read())", flags=["--output", path], cwd=tmp_path)
    assert done.stdout == "older\n" and "Nothing was watched" in json.loads(path.read_text())["unwatched"][0]
