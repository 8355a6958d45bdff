import json

import pytest

from helpers import ROOT, passes, run

pytestmark = pytest.mark.no_torch
STORED, STORED_2 = (ROOT / f"tests/output/logs/format{number}" for number in (1, 2))


def report(folder, *options):
    return run("-m", "dtype_autofix", "report", folder, *options)


def test_a_log_in_format_1_opens_whole():
    merged = json.loads(passes(report(STORED, "--json")).stdout)
    (line,) = merged["lines"]
    assert (line["count"], line["ranks"], line["processes"], line["precision_lost"]) == (11, [0, 1], 2, True)
    assert merged["unreadable"] == []
    assert "/jobs/train.py:41" in report(STORED).stdout and "ranks 0-1" in report(STORED).stdout


@pytest.mark.parametrize("options", [[], ["--json"]], ids=["table", "json"])
def test_a_log_in_format_1_gives_the_report_that_it_gave_when_it_was_written(options):
    assert report(STORED, *options).stdout == (STORED / f"version1{'.json' if options else '.txt'}").read_text()


def test_a_log_whose_name_is_in_capitals_is_read(tmp_path):
    (tmp_path / "VERSION1.JSONL").write_bytes((STORED / "version1.jsonl").read_bytes())
    assert report(tmp_path).stdout == report(STORED).stdout


def test_a_log_in_format_2_opens_whole():
    merged = json.loads(passes(report(STORED_2, "--json")).stdout)
    assert [line.get("kind") for line in merged["lines"]] == [None, "warning", "finding"] and not merged["unreadable"]


def test_bad_lines_are_named_and_the_rest_is_kept(tmp_path):
    good = (STORED / "version1.jsonl").read_bytes().splitlines(keepends=True)[0]
    bad = [b"\xff\xfe\n", b"[1]\n", good.replace(b'version": 1', b'version": 9'), good.replace(b": 41", b': "x"')]
    (tmp_path / "a.jsonl").write_bytes(b"".join([*bad, good, good[:50]]))
    done = passes(report(tmp_path))
    assert "train.py:41" in done.stdout and len(done.stderr.splitlines()) == 5
    assert "a.jsonl:6: torn last line" in done.stderr and "a.jsonl:3: format version 9" in done.stderr


def test_an_empty_or_missing_folder(tmp_path):
    assert passes(report(tmp_path)).stdout == "No repairs are logged.\n"
    assert report(tmp_path / "no").returncode == 2 and "is not a folder" in report(tmp_path / "no").stderr


def test_each_entry_shows_its_layers(tmp_path):
    record = json.loads(next(STORED_2.glob("*.jsonl")).read_text().splitlines()[0])
    lines = (json.dumps({**record, "layer": f"blocks.{number}\x1b"}) + "\n" for number in range(5))
    (tmp_path / "a.jsonl").write_text("".join(lines))
    assert r"in blocks.0\x1b, blocks.1\x1b, blocks.2\x1b and 2 more" in report(tmp_path).stdout
    assert len(json.loads(report(tmp_path, "--json").stdout)["lines"][0]["layers"]) == 5
