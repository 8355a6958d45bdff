"""Merges the repair logs of any number of processes into the lines to fix by hand. It reads one record at a time."""

from __future__ import annotations

import argparse
import json
import reprlib
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

from dtype_autofix.cli.errors import UsageError
from dtype_autofix.core import events
from dtype_autofix.output.text import printable, wrapped

MAX_RECORD_BYTES = 64 * 1024
MAX_LINES_TO_FIX = 20_000
MAX_DISTINCT_BYTES = 128 * 2**20
"""Of the records that each add a line, a process, a rank or a pair of dtypes. Only those take memory."""
MAX_NAMED_UNREADABLE = 20

_READABLE_VERSIONS = (1, 2)
_ADDED_IN_FORMAT_2 = {"kind": "repair", "message": ""}
_MOST_LAYERS_SHOWN = 3
_FIELD_TYPES: dict[str, Any] = {
    **dict.fromkeys(["time", "host", "patch", "file", "from", "to", "fix_by_hand", "kind", "message"], str),
    **dict.fromkeys(["pid", "line", "count"], int),
    "rank": (int, type(None)),
    "precision_lost": bool,
}


@dataclass
class MergedLogs:
    lines: list[dict[str, Any]] = field(default_factory=list)
    unreadable: list[str] = field(default_factory=list)
    """The first few."""
    unreadable_count: int = 0

    def skip(self, place: object, reason: object) -> None:
        self.unreadable_count += 1
        if self.unreadable_count <= MAX_NAMED_UNREADABLE:
            self.unreadable.append(f"{place}: {reason}")


class _Tally:
    """The records of one patch at one line."""

    def __init__(self, record: dict[str, Any]) -> None:
        self._fields = {name: record[name] for name in ("file", "line", "patch", "fix_by_hand")}
        if record["kind"] != "repair":
            self._fields.update(kind=record["kind"], message=record["message"])
        self._dtypes: set[str] = set()
        self._layers: dict[str, None] = {}
        self._ranks: set[Any] = set()
        self._processes: set[tuple[str, int]] = set()
        self._precision_lost, self._count, self._first_time = False, 0, record["time"]

    def add(self, record: dict[str, Any]) -> bool:
        """Whether the record had anything new in it."""
        known = len(self._dtypes) + len(self._layers) + len(self._ranks) + len(self._processes)
        self._dtypes.add(f"{record['from']} -> {record['to']}")
        self._layers.update({layer: None} if (layer := record.get("layer")) and isinstance(layer, str) else {})
        self._ranks.add(record["rank"])
        self._processes.add((record["host"], record["pid"]))
        self._precision_lost |= record["precision_lost"]
        self._count += record["count"]
        self._first_time = min(self._first_time, record["time"])
        return known < len(self._dtypes) + len(self._layers) + len(self._ranks) + len(self._processes)

    def summary(self) -> dict[str, Any]:
        return {
            **self._fields,
            **({"layers": list(self._layers)} if self._layers else {}),
            "dtypes": sorted(self._dtypes),
            "precision_lost": self._precision_lost,
            "count": self._count,
            "ranks": sorted(self._ranks - {None}),
            "processes": len(self._processes),
            "first_time": self._first_time,
        }


def merge(folder: Path) -> MergedLogs:
    report, distinct_bytes = MergedLogs(), 0
    tallies: dict[tuple[str, int, str], _Tally] = {}
    for path in sorted(folder.rglob("*.[jJ][sS][oO][nN][lL]")):
        for record, size in _records(path, report):
            key = record["file"], record["line"], record["patch"]
            if (tallies.get(key) or tallies.setdefault(key, _Tally(record))).add(record):
                distinct_bytes += size
                if len(tallies) > MAX_LINES_TO_FIX or distinct_bytes > MAX_DISTINCT_BYTES:
                    raise UsageError(
                        f"the logs under {folder} name more than {MAX_LINES_TO_FIX:,} lines, or hold more than "
                        f"{MAX_DISTINCT_BYTES >> 20} MiB of records that differ. Report on one job's folder at a time."
                    )
    report.lines = [tallies[key].summary() for key in sorted(tallies)]
    return report


def _records(path: Path, report: MergedLogs) -> Iterator[tuple[dict[str, Any], int]]:
    try:
        if not path.is_file():  # Opening a FIFO would wait for ever.
            raise OSError(0, "not a regular file")
        with path.open("rb") as file:
            for number, line in enumerate(_lines(file), 1):
                try:
                    if line.strip():
                        yield _parse(line), len(line)
                except ValueError as error:
                    report.skip(f"{path}:{number}", error)
    except OSError as error:
        report.skip(path, error.strerror)


def _lines(file: BinaryIO) -> Iterator[bytes]:
    """Of a line that is too long, only the beginning."""
    while line := file.readline(MAX_RECORD_BYTES + 1):
        yield line
        while line and not line.endswith(b"\n"):
            line = file.readline(MAX_RECORD_BYTES)


def _parse(line: bytes) -> dict[str, Any]:
    if len(line) > MAX_RECORD_BYTES:
        raise ValueError(f"longer than {MAX_RECORD_BYTES >> 10} KiB, so not a repair record")
    try:
        record = json.loads(line)
    except (ValueError, RecursionError):
        raise ValueError("not JSON" if line.endswith(b"\n") else "torn last line") from None
    if not isinstance(record, dict) or "format_version" not in record:
        raise ValueError("not a repair record")
    if record["format_version"] not in _READABLE_VERSIONS:
        raise ValueError(f"format version {reprlib.repr(record['format_version'])} needs a newer dtype-autofix")
    if record["format_version"] == 1:
        record.update(_ADDED_IN_FORMAT_2)
    for name, kind in _FIELD_TYPES.items():
        if not isinstance(record.get(name, ...), kind):
            raise ValueError(f"the field {name!r} is missing or of the wrong type")
    if not 0 <= record["count"] < 2**63:
        raise ValueError("the field 'count' is out of range")
    return record


def table(report: MergedLogs) -> str:
    if not report.lines:
        return "No repairs are logged."
    count = "TIMES" if any("kind" in line for line in report.lines) else "REPAIRS"
    rows = [f"{count:>9}  {'PROCESSES':>9}  {'PATCH':<28}  LINE"]
    for line in report.lines:
        rows.append(printable(f"{line['count']:>9}  {line['processes']:>9}  {line['patch']:<28}  ") + _place(line))
        if layers := line.get("layers"):
            more = f" and {len(layers) - _MOST_LAYERS_SHOWN} more" if layers[_MOST_LAYERS_SHOWN:] else ""
            rows.append(printable(f"{' ' * 11}in {', '.join(layers[:_MOST_LAYERS_SHOWN])}{more}"))
        precision = "loses precision" if line["precision_lost"] else "exact"
        what = f"{line['kind']}: {line['message']}" if "kind" in line else f"{', '.join(line['dtypes'])} ({precision})"
        if line["ranks"]:
            what = f"{what.removesuffix('.')}; ranks {_ranges(line['ranks'])}"
        rows.append(wrapped(what, " " * 11))
        rows.append(wrapped(f"Fix by hand: {line['fix_by_hand']}", " " * 11))
    return "\n".join(rows)


def _place(line: dict[str, Any]) -> str:
    return printable(f"{line['file']}:{line['line']}")


def _ranges(numbers: list[int]) -> str:
    present = set(numbers)
    firsts = [number for number in numbers if number - 1 not in present]
    lasts = [number for number in numbers if number + 1 not in present]
    return ", ".join(str(first) if first == last else f"{first}-{last}" for first, last in zip(firsts, lasts))


def run(args: argparse.Namespace) -> int:
    if not args.folder.is_dir():
        raise UsageError(f"{args.folder} is not a folder. A job makes it at its first repair.")
    merged = merge(args.folder)
    for problem in merged.unreadable:
        print(events.PREFIX, "skipped", printable(problem), file=sys.stderr)
    if others := merged.unreadable_count - len(merged.unreadable):
        print(events.PREFIX, f"skipped {others:,} more unreadable lines or files", file=sys.stderr)
    fields = {"lines": merged.lines, "unreadable": merged.unreadable, **({"more_unreadable": others} if others else {})}
    print(json.dumps(fields, indent=2) if args.json else table(merged))
    return 0
