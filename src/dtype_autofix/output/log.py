"""Writes the repair log: one JSON Lines file for each process. docs/audit.md gives the format."""

from __future__ import annotations

import json
import os
import socket
import threading
import time
from collections import Counter
from datetime import datetime, timezone

from dtype_autofix.core import callsites, events, registry

FORMAT_VERSION = 2


class _Log:
    def __init__(self, folder: str) -> None:
        # Unlike atexit, this also runs in multiprocessing's workers. It is slow to import, and seldom needed.
        from multiprocessing.util import Finalize

        # The time keeps a restarted container, which has the same host and pid, off a file with a torn end.
        self._path = os.path.join(folder, f"{socket.gethostname()}-{os.getpid()}-{time.time_ns()}.jsonl")
        self._lock = threading.RLock()
        self._fired: Counter[events.Fault] = Counter()
        self._written: Counter[events.Fault] = Counter()
        self._rank: int | None = None
        self._broken = False
        Finalize(None, self._write_remainders, exitpriority=0)

    def add(self, fault: events.Fault) -> None:
        with self._lock:
            self._fired[fault] += 1
            # At 1, 10, 100 and so on: a killed job keeps the order of magnitude, and the file stays small.
            if self._fired[fault] >= 10 * self._written[fault]:
                self._rank = callsites.rank()  # Kept for the exit, when the process group is gone.
                self._write(fault)

    def _write_remainders(self) -> None:
        with self._lock:
            for fault in self._fired - self._written:
                self._write(fault)

    def _write(self, fault: events.Fault) -> None:
        record = {
            "format_version": FORMAT_VERSION,
            "time": datetime.now(timezone.utc).isoformat(timespec="milliseconds"),
            "host": socket.gethostname(),
            "rank": self._rank,
            "pid": os.getpid(),
            "patch": fault.patch,
            "file": fault.site.file,
            "line": fault.site.line,
            "layer": fault.layer,
            "subject": fault.event.subject,
            **_fields_of(fault.event),
            "count": self._fired[fault] - self._written[fault],
            "fix_by_hand": fault.by_hand,
        }
        self._written[fault] = self._fired[fault]
        if self._broken:
            return
        try:
            os.makedirs(os.path.dirname(self._path), exist_ok=True)
            with open(self._path, "a", encoding="utf-8") as file:
                file.write(json.dumps(record) + "\n")
        except OSError as error:
            self._broken = True
            events.internal_warning(f"DTYPE_AUTOFIX_LOG cannot be written, so repairs go on without the log: {error}")


def _fields_of(event: events.Repair | events.Diagnostic) -> dict[str, object]:
    if isinstance(event, events.Repair):
        found, used = events.dtype_name(event.found), events.dtype_name(event.used)
        return {"kind": "repair", "from": found, "to": used, "precision_lost": event.lossy, "message": ""}
    dtype = events.dtype_name(event.dtype)
    return {"kind": event.kind, "from": dtype, "to": dtype, "precision_lost": False, "message": event.message}


_logs: dict[int, _Log] = {}


def add(fault: events.Fault) -> None:
    if folder := registry.current_settings().log_folder:
        pid = os.getpid()  # A forked worker starts a log of its own.
        (_logs.get(pid) or _logs.setdefault(pid, _Log(folder))).add(fault.without_detail)
