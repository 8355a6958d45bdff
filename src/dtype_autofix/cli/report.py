"""Merges the repair logs of any number of processes into the lines to fix by hand."""

from __future__ import annotations

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dtype_autofix.output.text import printable, wrapped

_READABLE_VERSIONS = (1,)
_FIELD_TYPES: dict[str, Any] = {
    **dict.fromkeys(["time", "host", "patch", "file", "from", "to", "fix_by_hand"], str),
    **dict.fromkeys(["pid", "line", "count"], int),
    "rank": (int, type(None)),
    "precision_lost": bool,
}


@dataclass
class Report:
    lines: list[dict[str, Any]]
    unreadable: list[str]


def merge(folder: Path) -> Report:
    unreadable: list[str] = []
    groups: dict[tuple[str, int, str], list[dict[str, Any]]] = {}
    for path in sorted(folder.rglob("*.jsonl")):
        for record in _records(path, unreadable):
            groups.setdefault((record["file"], record["line"], record["patch"]), []).append(record)
    return Report([_summary(groups[key]) for key in sorted(groups)], unreadable)


def _records(path: Path, unreadable: list[str]) -> Iterator[dict[str, Any]]:
    try:
        lines = path.read_bytes().splitlines(keepends=True)
    except OSError as error:
        unreadable.append(f"{path}: {error.strerror}")
        return
    for number, line in enumerate(lines, 1):
        try:
            if line.strip():
                yield _parse(line)
        except ValueError as error:
            unreadable.append(f"{path}:{number}: {error}")


def _parse(line: bytes) -> dict[str, Any]:
    try:
        record = json.loads(line)
    except ValueError:
        raise ValueError("not JSON" if line.endswith(b"\n") else "torn last line") from None
    if not isinstance(record, dict) or "format_version" not in record:
        raise ValueError("not a repair record")
    if record["format_version"] not in _READABLE_VERSIONS:
        raise ValueError(f"format version {record['format_version']!r} needs a newer dtype-autofix")
    for name, kind in _FIELD_TYPES.items():
        if name not in record or not isinstance(record[name], kind):
            raise ValueError(f"the field {name!r} is missing or of the wrong type")
    return record


def _summary(records: list[dict[str, Any]]) -> dict[str, Any]:
    return {
        **{name: records[0][name] for name in ("file", "line", "patch", "fix_by_hand")},
        "dtypes": sorted({f"{record['from']} -> {record['to']}" for record in records}),
        "precision_lost": any(record["precision_lost"] for record in records),
        "count": sum(record["count"] for record in records),
        "ranks": sorted({record["rank"] for record in records} - {None}),
        "processes": len({(record["host"], record["pid"]) for record in records}),
        "first_time": min(record["time"] for record in records),
    }


def table(report: Report) -> str:
    if not report.lines:
        return "No repairs are logged."
    rows = [f"{'REPAIRS':>9}  {'PROCESSES':>9}  {'PATCH':<28}  LINE"]
    for line in report.lines:
        rows.append(printable(f"{line['count']:>9}  {line['processes']:>9}  {line['patch']:<28}  ") + _place(line))
        precision = "loses precision" if line["precision_lost"] else "exact"
        ranks = f"; ranks {_ranges(line['ranks'])}" if line["ranks"] else ""
        rows.append(wrapped(f"{', '.join(line['dtypes'])} ({precision}){ranks}", " " * 11))
        rows.append(wrapped(f"Fix by hand: {line['fix_by_hand']}", " " * 11))
    return "\n".join(rows)


def _place(line: dict[str, Any]) -> str:
    return printable(f"{line['file']}:{line['line']}")


def _ranges(numbers: list[int]) -> str:
    present = set(numbers)
    firsts = [number for number in numbers if number - 1 not in present]
    lasts = [number for number in numbers if number + 1 not in present]
    return ", ".join(str(first) if first == last else f"{first}-{last}" for first, last in zip(firsts, lasts))
