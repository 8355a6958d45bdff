"""The commands take odd input calmly: soon, in little memory, with no traceback and no flood of lines."""

import json
import os
import resource
import subprocess
import sys

import pytest

from dtype_autofix.cli import explain, report
from helpers import ROOT

pytestmark = pytest.mark.no_torch
RECORD = json.loads((ROOT / "tests/output/logs/format1/version1.jsonl").read_text().splitlines()[0])
ERROR = b"mat1 and mat2 must have the same dtype, but got Float and BFloat16\n"


@pytest.fixture
def shell(tmp_path):
    def set_limits():
        resource.setrlimit(resource.RLIMIT_AS, (200 << 20,) * 2)
        resource.setrlimit(resource.RLIMIT_CPU, (10, 10))

    def run(arguments, stdin=b"", log="", prefix=""):
        (tmp_path / "a.jsonl").write_text(log)
        command = ["bash", "-o", "pipefail", "-c", f"{prefix} {sys.executable} -m dtype_autofix {arguments}"]
        done = subprocess.run(
            command, input=stdin, cwd=tmp_path, capture_output=True, preexec_fn=set_limits, timeout=60
        )
        assert b"Traceback" not in done.stderr and len(done.stderr) < 3000, done.stderr[-500:]
        return done.returncode, done.stdout.decode(), done.stderr.decode()

    return run


def records(count, /, **fields):
    return "".join(json.dumps({**RECORD, "line": number, **fields}) + "\n" for number in range(count))


@pytest.mark.parametrize("arguments", ["report . | head -1", "list | true", "explain torch_matmul >&-"])
def test_a_closed_pipe(shell, arguments):
    assert shell(arguments, log=records(3000))[::2] == (0, "")


def test_a_closed_standard_input(shell):
    status, _, stderr = shell("explain <&-")
    assert status == 2 and "pipe a traceback in" in stderr


def test_a_terminal_that_cannot_show_a_file_name(shell):
    assert r"\u5b57.py" in shell("report .", log=records(1, file="字.py"), prefix="PYTHONIOENCODING=ascii")[1]


def test_a_long_log_takes_no_more_memory(shell):
    (line,) = json.loads(shell("report . --json", log=records(1, count=1, fix_by_hand="x" * 2000) * 60_000)[1])["lines"]
    assert line["count"] == 60_000


@pytest.mark.parametrize(
    ("odd", "count", "reason"),
    [
        ('{"text": "a"}\n' * 20_000, 20_000, "skipped 19,980 more"),
        ("[" * 50_000 + "\n", 1, "not JSON"),
        ("[" * 30_000 + "]" * 30_000 + "\n", 1, "a.jsonl:1: not "),  # Python 3.15 can read this much nesting.
        ("x" * 5_000_000 + "\n", 1, "longer than 64 KiB"),
        (records(1, count=10**400), 1, "out of range"),
        (records(1, format_version="9" * 9000), 1, "needs a newer"),
    ],
    ids=["a data set", "nested and open", "nested", "one long line", "a huge count", "a long version"],
)
def test_what_is_no_record_is_skipped_and_the_rest_is_kept(shell, odd, count, reason):
    status, stdout, stderr = shell("report . --json", log=odd + records(2))
    merged = json.loads(stdout)
    assert status == 0 and len(merged["lines"]) == 2 and reason in stderr
    assert len(merged["unreadable"]) + merged.get("more_unreadable", 0) == count


def test_a_fifo_a_folder_and_a_device_among_the_logs(shell, tmp_path):
    os.mkfifo(tmp_path / "b.jsonl")
    (tmp_path / "c.jsonl").mkdir()
    (tmp_path / "d.jsonl").symlink_to("/dev/zero")
    status, stdout, stderr = shell("report .", log=records(1))
    assert status == 0 and RECORD["file"] in stdout and stderr.count("not a regular file") == 3


def test_logs_past_the_limit_are_refused(shell):
    status, stdout, stderr = shell("report .", log=records(report.MAX_LINES_TO_FIX + 1))
    assert (status, stdout) == (2, "") and "one job's folder at a time" in stderr


def test_endless_text_is_refused(shell):
    status, _, stderr = shell("explain < /dev/zero")
    assert status == 2 and f"over {explain.MAX_PASTED_BYTES >> 20} MiB" in stderr


@pytest.mark.parametrize(
    "piece",
    [b"abcdefghij", b"expected scalar type Half ", b"(pid=", b"pid=", b"1:", b" ", b"[1]", b"\x1b[1;", b"File/"],
)
def test_a_megabyte_of_pasted_text(shell, piece):
    text = b"(" + piece * (2**20 // len(piece))
    assert shell("explain", text)[0] == 1
    assert shell("explain", text + b"\n" + ERROR)[1].startswith("# ")
