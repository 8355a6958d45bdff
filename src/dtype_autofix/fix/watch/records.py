"""Appends to the file that the command reads. Each record goes at once, so a killed process loses nothing."""

from __future__ import annotations

import contextlib
import json
from collections import Counter
from typing import Any

from dtype_autofix.core import registry

_written: set[str] = set()
_counts: Counter[str] = Counter()


def write(kind: str, **fields: Any) -> None:
    """A record that has been written is not repeated. A dtype is written as its name."""
    if (line := json.dumps({"kind": kind, **fields}, default=str)) not in _written:
        _written.add(line)
        # A process may outlive the command, which removes the file as it ends.
        with contextlib.suppress(OSError), open(registry.current_settings().fix_file or "", "ab", 0) as file:
            file.write(f"{line}\n".encode())


def count(name: str) -> None:
    """At each power of two, which is enough to tell a line that runs once in a step from one in every layer."""
    _counts[name] += 1
    if (number := _counts[name]) & (number - 1) == 0:
        write("count", name=name, number=number)
