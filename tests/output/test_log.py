import json
from pathlib import Path

import pytest

from helpers import passes, run

pytestmark = pytest.mark.no_torch
REPEAT = "import toy.first as t\nfor _ in range({}): t.answer()\n"
STORED = Path(__file__).with_name("logs") / "format2"


def records(folder):
    return [json.loads(line) for path in folder.iterdir() for line in path.read_text().splitlines()]


def report(folder, *options):
    return run("-m", "dtype_autofix", "report", folder, *options)


def test_a_killed_job_keeps_its_first_record(sandbox, tmp_path):
    log = tmp_path / "new/log"
    sandbox.run(REPEAT.format(2) + "import os; os.kill(os.getpid(), 9)", DTYPE_AUTOFIX_LOG=log, RANK=5)
    (record,) = records(log)
    assert record.keys() == json.loads((STORED / "version2.jsonl").read_text().splitlines()[0]).keys()
    assert [record[name] for name in ("patch", "file", "line", "rank")] == ["toy_halved", "<string>", 2, 5]


def test_counts_are_exact_and_neither_the_log_nor_memory_grows_with_them(sandbox, tmp_path):
    code = """
        import gc, tracemalloc, toy.first as t
        for count in 100, 20_000:
            tracemalloc.start()
            for _ in range(count): t.answer()
            gc.collect()  # It also empties the interpreter's free lists.
            grown = tracemalloc.get_traced_memory()[0]
            tracemalloc.stop()
        assert grown < 20_000, grown
    """
    passes(sandbox.run(code, DTYPE_AUTOFIX_LOG=tmp_path / "log"))
    assert [record["count"] for record in records(tmp_path / "log")] == [1, 9, 90, 900, 9000, 10_100]


@pytest.mark.parametrize("full", [False, True], ids=["not a folder", "no room"])
def test_a_log_that_cannot_be_written_gets_one_warning(sandbox, tmp_path, full):
    (tmp_path / "file").touch()
    no_room = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0)); " * full
    log = tmp_path / ("log" if full else "file/log")
    done = passes(sandbox.run(no_room + REPEAT.format(200), DTYPE_AUTOFIX_LOG=log, PYTHONDONTWRITEBYTECODE=1))
    assert done.stderr.count("cannot be written") == 1


def test_a_warning_reaches_the_log_the_report_and_the_status(sandbox, tmp_path):
    fix = """
        from dtype_autofix.authoring import Diagnostic, after, warn_of

        def changes(module):
            diagnostic = Diagnostic("warning", "the answer", "half", "it is halved.")
            return [after(module, "answer", lambda call: warn_of("toy_halved", diagnostic))]
    """
    sandbox.add_patch("toy_halved", fix)
    code = REPEAT.format(1) + "import dtype_autofix; print(dtype_autofix.status()['patches']['toy_halved']['fired'])"
    assert passes(sandbox.run(code, DTYPE_AUTOFIX_LOG=tmp_path / "log")).stdout == "1\n"
    (line,) = json.loads(report(tmp_path / "log", "--json").stdout)["lines"]
    assert (line["kind"], line["message"], line["count"]) == ("warning", "it is halved.", 1)
    assert "warning: it is halved." in report(tmp_path / "log").stdout


def test_a_file_name_stays_text(sandbox, tmp_path):
    name = "a\nb\x1b[2J%s.py"
    done = sandbox.run(f"exec(compile({REPEAT.format(1)!r}, {name!r}, 'exec'))", DTYPE_AUTOFIX_LOG=tmp_path / "log")
    assert records(tmp_path / "log")[0]["file"] == name
    for text in done.stderr, report(tmp_path / "log").stdout:
        assert r"a\nb\x1b[2J%s.py:2" in text
