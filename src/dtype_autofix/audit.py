"""Writes the repair log: one JSON Lines file for each process. docs/audit.md gives the format."""

from __future__ import annotations

import json
import os
import socket
import threading
import time
from collections import Counter
from datetime import datetime, timezone

from dtype_autofix import notices, registry

FORMAT_VERSION = 1


class _Log:
    def __init__(self, folder: str) -> None:
        # Unlike atexit, this also runs in multiprocessing's workers. It is slow to import, and seldom needed.
        from multiprocessing.util import Finalize

        # The time keeps a restarted container, which has the same host and pid, off a file with a torn end.
        self._path = os.path.join(folder, f"{socket.gethostname()}-{os.getpid()}-{time.time_ns()}.jsonl")
        self._lock = threading.RLock()
        self._fired: Counter[notices.Repair] = Counter()
        self._written: Counter[notices.Repair] = Counter()
        self._rank: int | None = None
        self._broken = False
        Finalize(None, self._write_remainders, exitpriority=0)

    def count(self, repair: notices.Repair) -> None:
        with self._lock:
            self._fired[repair] += 1
            # At 1, 10, 100 and so on: a killed job keeps the order of magnitude, and the file stays small.
            if self._fired[repair] >= 10 * self._written[repair]:
                self._rank = notices.rank()  # Kept for the exit, when the process group is gone.
                self._write(repair)

    def _write_remainders(self) -> None:
        with self._lock:
            for repair in self._fired - self._written:
                self._write(repair)

    def _write(self, repair: notices.Repair) -> None:
        record = {
            "format_version": FORMAT_VERSION,
            "time": datetime.now(timezone.utc).isoformat(timespec="milliseconds"),
            "host": socket.gethostname(),
            "rank": self._rank,
            "pid": os.getpid(),
            "patch": repair.patch,
            "file": repair.site.file,
            "line": repair.site.line,
            "subject": repair.subject,
            "from": notices.dtype_name(repair.found),
            "to": notices.dtype_name(repair.used),
            "precision_lost": repair.lossy,
            "count": self._fired[repair] - self._written[repair],
            "fix_by_hand": registry.patches()[repair.patch].advice.by_hand,
        }
        self._written[repair] = self._fired[repair]
        if self._broken:
            return
        try:
            os.makedirs(os.path.dirname(self._path), exist_ok=True)
            with open(self._path, "a", encoding="utf-8") as file:
                file.write(json.dumps(record) + "\n")
        except OSError as error:
            self._broken = True
            notices.warn(f"DTYPE_AUTOFIX_LOG cannot be written, so repairs go on without the log: {error}")


_logs: dict[int, _Log] = {}


def count(folder: str, repair: notices.Repair) -> None:
    pid = os.getpid()  # A forked worker starts a log of its own.
    (_logs.get(pid) or _logs.setdefault(pid, _Log(folder))).count(repair)
