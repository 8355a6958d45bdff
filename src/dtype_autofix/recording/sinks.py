"""Takes records from a watched process to whoever reads them."""

from __future__ import annotations

import contextlib
import os
import pickle
import shutil
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from dtype_autofix.recording.records import Count, RecordsLost, WatchStarted

Sink = Callable[[Any], None]
_Record = TypeVar("_Record")
_INCOMPLETE = ".incomplete"
_PROTOCOL = 4
"""The command may run on another Python than the one that reads its records."""


class Recorder:
    """Hands each record to a sink, once."""

    def __init__(self, sink: Sink) -> None:
        self._sink, self.start_time = sink, time.time()
        self._seen: set[Hashable] = set()
        self._counts: Counter[Hashable] = Counter()
        self.write(WatchStarted())

    def is_new(self, key: Any) -> bool:
        """True the first time that it is asked about a key."""
        was_seen = key in self._seen
        self._seen.add(key)
        return not was_seen

    def write(self, record: Any, key: Hashable = None) -> None:
        """Write a record, unless it, or one with the same key, has been written."""
        if self.is_new((type(record), record if key is None else key)):
            self._sink(record)

    def count(self, key: Hashable) -> None:
        """Count an event. It is written at each power of two, so a process that is killed loses under half."""
        total = self._counts[key] = self._counts[key] + 1
        if total & (total - 1) == 0:
            self._sink(Count(key, total - total // 2))

    def flush_counts(self) -> None:
        """Write what has been counted since the last power of two, and start again."""
        for key, total in list(self._counts.items()):
            if unwritten := total - 2 ** (total.bit_length() - 1):
                self._sink(Count(key, unwritten))
        self.forget_counts()

    def forget_counts(self) -> None:
        self._counts.clear()


class Records:
    """The records of one run, from all of its processes."""

    def __init__(self, records: Iterable[Any] = ()) -> None:
        self._by_type: defaultdict[type, list[Any]] = defaultdict(list)
        for record in records:
            self._by_type[type(record)].append(record)

    def __iter__(self) -> Iterator[Any]:
        return (record for records in self._by_type.values() for record in records)

    def of_type(self, kind: type[_Record]) -> list[_Record]:
        return self._by_type[kind]

    def counts(self) -> Counter[Any]:
        totals: Counter[Any] = Counter()
        for key, number in self.of_type(Count):
            totals[key] += number
        return totals


class RecordFolder:
    """A private temporary folder, with a file of pickled records for each process.

    Appends to a shared file would not be atomic on Windows. Each record is written at once, so a process that is killed
    loses none.
    """

    def __init__(self, path: str) -> None:
        self.path = path

    @classmethod
    @contextlib.contextmanager
    def temporary(cls) -> Iterator[RecordFolder]:
        path, owner = tempfile.mkdtemp(prefix="dtype-autofix-"), os.getpid()
        try:
            yield cls(path)
        finally:
            if os.getpid() == owner:  # A fork may end first.
                shutil.rmtree(path, ignore_errors=True)

    def append(self, record: Any) -> None:
        path, data = os.path.join(self.path, str(os.getpid())), pickle.dumps(record, _PROTOCOL)
        try:
            with open(path, "ab") as file:
                file.write(data)
        except OSError:
            # A rename needs no room. A process may also outlive the command, which removes the folder as it ends.
            with contextlib.suppress(OSError):
                os.rename(path, f"{path}-{time.time_ns()}{_INCOMPLETE}")

    def read(self) -> Records:
        paths = sorted(Path(self.path).glob("*"))
        lost = [RecordsLost()] if any(path.suffix == _INCOMPLETE for path in paths) else []
        return Records([*lost, *(record for path in paths for record in _records_in(path))])


def _records_in(path: Path) -> Iterator[Any]:
    # A process that was killed may have left half a record at the end.
    with path.open("rb") as file, contextlib.suppress(EOFError, pickle.UnpicklingError):
        while True:
            yield pickle.load(file)
