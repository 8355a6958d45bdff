"""Runs a command whose Python processes watch themselves, and sums up what they have found."""

from __future__ import annotations

import os
import signal
from typing import Any

from dtype_autofix.cli import child
from dtype_autofix.core import settings
from dtype_autofix.output.text import say

_NOTHING_COMPARED = "nothing was compared with float32, because no half-precision value was seen to reach an output."
_MOST_ROWS = 10


def run(command: list[str], has_shadows: bool) -> int:
    variables = {settings.SHADOWS_VARIABLE: "1" if has_shadows else ""}
    status, _, records = child.run(command, settings.FINDINGS_VARIABLE, variables)
    for line in [*(drift_table(records) if has_shadows and records else ()), *summary(records)]:
        say(line)
    if status < 0:  # A signal has ended the command, so it ends this process too.
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    return status


def summary(records: list[dict[str, Any]]) -> list[str]:
    if not records:
        return [f"nothing was watched, {child.WHY_NOTHING_WAS_WATCHED}"]
    # Ranks find the same things, and the first to find one stands for the others.
    findings: dict[str, str] = {}
    explained = {topic for record in records for topic in record.get("explains", ())}
    for record in sorted((each for each in records if "text" in each), key=lambda record: record["time"]):
        if record["topic"] not in explained:
            findings.setdefault(record["key"], record["text"])
    unwatched = list(dict.fromkeys(record["unwatched"] for record in records if "unwatched" in record))
    limits = f", but it could not watch {' or '.join(unwatched)}" if unwatched else ""
    if not findings:
        return [f"diagnose has no findings{limits}."]
    heading = "1 finding" if len(findings) == 1 else f"{len(findings)} findings, with the first cause first"
    return [f"diagnose has {heading}{limits}:", *(f"{n}. {text}" for n, text in enumerate(findings.values(), 1))]


def drift_table(records: list[dict[str, Any]]) -> list[str]:
    """Each place has the worst drift that any process has seen there."""
    drifts: dict[str, float] = {}
    for record in sorted((each for each in records if "drift" in each), key=lambda record: -record["drift"]):
        drifts.setdefault(record["place"], record["drift"])
    if not drifts:
        return [_NOTHING_COMPARED]
    rows = [f"{drift:9,.{2 if drift < 0.001 else 1}%}  {place}" for place, drift in drifts.items()]
    rest = [f"and {len(rows) - _MOST_ROWS} more with less drift."] if rows[_MOST_ROWS:] else []
    return ["drift from float32, worst first:", *rows[:_MOST_ROWS], *rest]
