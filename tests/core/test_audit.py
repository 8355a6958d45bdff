import json
from pathlib import Path

import pytest

from helpers import passes, run

REPEAT = "import toy.first as t\nfor _ in range({}): t.answer()\n"
STORED, STORED_2 = (Path(__file__).with_name("logs") / f"format{number}" for number in (1, 2))


def records(folder):
    return [json.loads(line) for path in folder.iterdir() for line in path.read_text().splitlines()]


def report(folder, *options):
    return run("-m", "dtype_autofix", "report", folder, *options)


def test_a_killed_job_keeps_its_first_record(sandbox, tmp_path):
    log = tmp_path / "new/log"
    sandbox.run(REPEAT.format(2) + "import os; os.kill(os.getpid(), 9)", DTYPE_AUTOFIX_LOG=log, RANK=5)
    (record,) = records(log)
    assert record.keys() == json.loads((STORED_2 / "version2.jsonl").read_text().splitlines()[0]).keys()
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


def test_a_log_in_format_1_opens_whole():
    merged = json.loads(passes(report(STORED, "--json")).stdout)
    (line,) = merged["lines"]
    assert (line["count"], line["ranks"], line["processes"], line["precision_lost"]) == (11, [0, 1], 2, True)
    assert merged["unreadable"] == []
    assert "/jobs/train.py:41" in report(STORED).stdout and "ranks 0-1" in report(STORED).stdout


@pytest.mark.parametrize("options", [[], ["--json"]], ids=["table", "json"])
def test_a_log_in_format_1_gives_the_report_that_it_gave_when_it_was_written(options):
    assert report(STORED, *options).stdout == (STORED / f"version1{'.json' if options else '.txt'}").read_text()


def test_a_log_in_format_2_opens_whole():
    merged = json.loads(passes(report(STORED_2, "--json")).stdout)
    assert [line.get("kind") for line in merged["lines"]] == [None, "warning", "finding"] and not merged["unreadable"]


def test_a_warning_reaches_the_log_the_report_and_the_status(sandbox, tmp_path):
    fix = """
        from dtype_autofix.authoring import Concern, after, warn_of

        def changes(module):
            concern = Concern("warning", "the answer", "half", "it is halved.")
            return [after(module, "answer", lambda call: warn_of("toy_halved", concern))]
    """
    sandbox.add_patch("toy_halved", fix)
    code = REPEAT.format(1) + "import dtype_autofix; print(dtype_autofix.status()['patches']['toy_halved']['fired'])"
    assert passes(sandbox.run(code, DTYPE_AUTOFIX_LOG=tmp_path / "log")).stdout == "1\n"
    (line,) = json.loads(report(tmp_path / "log", "--json").stdout)["lines"]
    assert (line["kind"], line["message"], line["count"]) == ("warning", "it is halved.", 1)
    assert "warning: it is halved." in report(tmp_path / "log").stdout


def test_bad_lines_are_named_and_the_rest_is_kept(tmp_path):
    good = (STORED / "version1.jsonl").read_bytes().splitlines(keepends=True)[0]
    bad = [b"\xff\xfe\n", b"[1]\n", good.replace(b'version": 1', b'version": 9'), good.replace(b": 41", b': "x"')]
    (tmp_path / "a.jsonl").write_bytes(b"".join([*bad, good, good[:50]]))
    done = passes(report(tmp_path))
    assert "train.py:41" in done.stdout and len(done.stderr.splitlines()) == 5
    assert "a.jsonl:6: torn last line" in done.stderr and "a.jsonl:3: format version 9" in done.stderr


def test_a_file_name_stays_text(sandbox, tmp_path):
    name = "a\nb\x1b[2J%s.py"
    done = sandbox.run(f"exec(compile({REPEAT.format(1)!r}, {name!r}, 'exec'))", DTYPE_AUTOFIX_LOG=tmp_path / "log")
    assert records(tmp_path / "log")[0]["file"] == name
    for text in done.stderr, report(tmp_path / "log").stdout:
        assert r"a\nb\x1b[2J%s.py:2" in text


def test_an_empty_or_missing_folder(tmp_path):
    assert passes(report(tmp_path)).stdout == "No repairs are logged.\n"
    assert report(tmp_path / "no").returncode == 2 and "is not a folder" in report(tmp_path / "no").stderr
