"""Runs a command whose Python processes watch themselves, and sums up what they have found."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import tempfile
from pathlib import Path
from typing import Any

from dtype_autofix.cli import child
from dtype_autofix.core import settings
from dtype_autofix.output.text import say

_NOTHING_WATCHED = (
    "nothing was watched, because no process imported torch with this package started. If the command uses another "
    "Python, install dtype-autofix there too."
)


def run(command: list[str]) -> int:
    with tempfile.TemporaryDirectory(prefix="dtype-autofix-") as folder:
        (path := Path(folder, "findings")).touch()
        status, _ = child.run(command, {settings.FINDINGS_VARIABLE: str(path)})
        for line in summary(_records(path)):
            say(line)
    if status < 0:  # A signal has ended the command, so it ends this process too.
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    return status


def _records(path: Path) -> list[dict[str, Any]]:
    records = []
    for line in path.read_bytes().splitlines():
        with contextlib.suppress(ValueError):  # A process that was killed may have left half a line.
            records.append(json.loads(line))
    return records


def summary(records: list[dict[str, Any]]) -> list[str]:
    if not records:
        return [_NOTHING_WATCHED]
    # Ranks find the same things, and the first to find one stands for the others.
    findings: dict[str, str] = {}
    for record in sorted((each for each in records if "text" in each), key=lambda record: record["time"]):
        findings.setdefault(record["key"], record["text"])
    unwatched = list(dict.fromkeys(record["unwatched"] for record in records if "unwatched" in record))
    limits = f", but it could not watch {' or '.join(unwatched)}" if unwatched else ""
    if not findings:
        return [f"diagnose has no findings{limits}."]
    heading = "1 finding" if len(findings) == 1 else f"{len(findings)} findings, with the first cause first"
    return [f"diagnose has {heading}{limits}:", *(f"{n}. {text}" for n, text in enumerate(findings.values(), 1))]
