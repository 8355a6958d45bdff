"""Records reach their reader once, whole, and with their counts."""

import os
from pathlib import Path

import pytest

from dtype_autofix.recording.records import Count, WatchStarted
from dtype_autofix.recording.sinks import Recorder, RecordFolder, Records

pytestmark = pytest.mark.no_torch


@pytest.mark.parametrize("total", [1, 2, 3, 8, 1000])
def test_a_count_is_exact_at_the_end_and_over_half_before(total):
    recorder = Recorder((written := []).append)
    for _ in range(total):
        recorder.count("key")
    assert total / 2 < Records(written).counts()["key"] <= total and len(written) <= 11
    recorder.flush_counts()
    assert Records(written).counts() == {"key": total}


def test_a_record_is_written_once_and_is_not_taken_for_an_equal_tuple():
    recorder = Recorder((written := []).append)
    for record in Count("a", 1), Count("a", 1), ("a", 1):
        recorder.write(record)
    assert list(map(type, written)) == [WatchStarted, Count, tuple]


@pytest.mark.parametrize("lost_bytes", range(1, 40, 6))
def test_half_a_record_from_a_killed_process_loses_no_other(lost_bytes):
    with RecordFolder.temporary() as folder:
        folder.append(Count("kept", 1)), folder.append(Count("torn", 1))
        (path,) = Path(folder.path).iterdir()
        path.write_bytes(path.read_bytes()[:-lost_bytes])
        assert folder.read().of_type(Count) == [Count("kept", 1)]
    folder.append(Count("from a process that has outlived the command", 1))
    assert not os.path.exists(folder.path)
