"""The report of `diagnose`: the records of all processes, merged, as objects, as JSON data and as a summary."""

from __future__ import annotations

import dataclasses
import json
import os
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dtype_autofix.core import events
from dtype_autofix.core.callsites import CallSite
from dtype_autofix.output import text
from dtype_autofix.recording import findings
from dtype_autofix.recording.findings import Detection, OutputDrift, PatchWarning, Symptom, Unwatched
from dtype_autofix.recording.records import SharedPaths, Stopped, WatchStarted
from dtype_autofix.recording.sinks import Records
from dtype_autofix.reports import excerpts, fixes_by_hand, layer_rows, sentences
from dtype_autofix.reports.layer_rows import LayerRow

FORMAT_VERSION = 1
_MOST_ROWS = 10
_ABOUT_ROUNDING = (findings.UpdatesLost, findings.OptimizerStateRounded, findings.WholeNumbersRounded)


@dataclass(frozen=True)
class Finding:
    """One place where the numbers went wrong."""

    kind: str
    file: str
    line: int
    layer: str
    operator: str
    dtype: str
    rank: int | None
    message: str
    fix_by_hand: str
    caused_by_dtype: bool | None = None
    """None where that is not known."""
    library_file: str | None = None
    """With `library_line`, the innermost frame outside torch, if that is not the user's line."""
    library_line: int | None = None

    @classmethod
    def of(cls, detection: Detection) -> Finding:
        symptom = detection.symptom
        file, line = symptom.location.library or (None, None)
        finding = cls._of_fault(as_fault(symptom), detection.rank)
        return dataclasses.replace(
            finding, caused_by_dtype=symptom.caused_by_dtype, library_file=file, library_line=line
        )

    @classmethod
    def _of_fault(cls, fault: events.Fault, rank: int | None) -> Finding:
        found = fault.event
        assert isinstance(found, events.Diagnostic)
        message = f"{found.message} {found.sizes}".strip()
        return cls(fault.patch, *fault.site, fault.layer, found.subject, found.dtype, rank, message, fault.by_hand)

    @property
    def sites(self) -> list[CallSite]:
        """The user's line, and the library's if it has one."""
        library = [CallSite(self.library_file, self.library_line or 0)] if self.library_file else []
        return [CallSite(self.file, self.line), *library]

    @property
    def heading(self) -> str:
        return events.heading(self.kind, CallSite(self.file, self.line), self.rank, self.layer)

    def __str__(self) -> str:
        return f"{self.heading}: {self.message} {events.BY_HAND} {self.fix_by_hand}"


@dataclass(frozen=True)
class DriftRow:
    """How far the numbers that leave at one place are from float32. 0.22 is 22%."""

    what: str
    file: str
    line: int
    drift: float | None
    """That of the finite values. None if there are none."""
    non_finite: float = 0.0
    """The share of the values that are NaN or inf where float32 is finite."""
    note: str = ""
    """For a row over the threshold, why it has no finding of its own."""

    def __str__(self) -> str:
        drift = "-" if self.drift is None else f"{self.drift:,.{2 if self.drift < 0.001 else 1}%}"
        remarks = [f"{100 * self.non_finite:.3g}% of the values are NaN or inf"] if self.non_finite else []
        remarks += [self.note] if self.note else []
        return f"{drift:>9}  {self.what} at {CallSite(self.file, self.line)}" + "".join(f"; {each}" for each in remarks)


@dataclass(frozen=True)
class RepairRow:
    patch: str
    file: str
    line: int
    count: int


class Report:
    """What `diagnose` has found. It is empty until the watched block or command has ended."""

    def __init__(self, max_drift: float | None = None) -> None:
        self.max_drift = max_drift
        """The threshold of a finding, or None for a run without shadows."""
        self.findings: list[Finding] = []
        """The most harmful first, and otherwise in the order of their causes."""
        self.drifts: list[DriftRow] = []
        """The worst first."""
        self.layers: list[LayerRow] = []
        """In the order in which they first returned."""
        self.repairs: list[RepairRow] = []
        self.unwatched: list[str] = []
        """A sentence for each part of the program that could not be watched."""
        self._stop: Stopped | None = None
        self._excerpts: dict[CallSite, excerpts.Excerpt] = {}
        self._is_complete = self.was_watched = False
        self._gaps: list[str] = []
        self._printed: set[Finding] = set()

    def complete(self, records: Records, stderr: tuple[int, int] | None = None) -> None:
        """Fill the report in. The summary does not repeat the findings that have been printed to `stderr`."""
        self._is_complete, self.was_watched = True, bool(records.of_type(WatchStarted))
        by_key = _findings_in(records)
        self.findings, self.drifts = list(by_key.values()), _drifts_in(records)
        self.layers, self._stop = layer_rows.merged(records), next(iter(records.of_type(Stopped)), None)
        # The source is read now, since it may have been edited by the time that the page is made.
        self._excerpts = {site: excerpts.around(site) for each in self.findings for site in each.sites}
        printed = {each.symptom.key for each in records.of_type(Detection) if stderr and each.printed_to == stderr}
        self._printed = {finding for key, finding in by_key.items() if key in printed}
        counts = (pair for pair in records.counts().items() if isinstance(pair[0], findings.RepairSite))
        self.repairs = [RepairRow(patch, file, line, count) for (patch, (file, line)), count in counts]
        gaps = sorted(set(records.of_type(Unwatched)), key=lambda each: (each.gap.value, each.name))
        self._gaps = list(map(sentences.for_gap, gaps))
        self.unwatched = [f"diagnose could not watch {gap}." for gap in self._gaps]
        if not self.was_watched:
            self.unwatched.append(f"Nothing was watched, because {sentences.NO_PROCESS_WAS_WATCHED}")

    def to_dict(self) -> dict[str, Any]:
        """The report as data that `json.dumps` accepts."""
        tables = {
            name: list(map(dataclasses.asdict, getattr(self, name)))
            for name in ("findings", "drifts", "layers", "repairs")
        }
        return {"format_version": FORMAT_VERSION, **tables, "unwatched": list(self.unwatched)}

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the report as a page or as JSON, to a file whose name ends in .html or .json."""
        is_json = (path := checked_path(path)).suffix.lower() == ".json"
        contents = json.dumps(self.to_dict(), indent=2) + "\n" if is_json else self._as_html(is_a_document=True)
        path.write_text(contents, encoding="utf-8", errors="backslashreplace")

    def _repr_html_(self) -> str | None:
        return self._as_html(is_a_document=False) if self._is_complete else None

    def _as_html(self, is_a_document: bool) -> str:
        from dtype_autofix.reports import page  # A job that makes no page does not import Jinja2.

        return page.render(self, self._excerpts, self._stop, is_a_document)

    def summary(self) -> list[str]:
        """The lines of the closing summary."""
        if not self._is_complete:
            return ["diagnose is still watching. Its report is complete once the block has ended."]
        if not self.was_watched:
            return [f"nothing was watched, because {sentences.NO_PROCESS_WAS_WATCHED}"]
        stopped = [sentences.for_a_stop(self._stop)] if self._stop else []
        too_large = filter(None, [layer_rows.line_on_float16(self.layers)])
        return list(map(text.for_terminal, [*stopped, *self._drift_table(), *too_large, *self._list_of_findings()]))

    def __str__(self) -> str:
        return "\n".join(f"{events.PREFIX} {line}" for line in self.summary())

    __repr__ = __str__

    def _drift_table(self) -> Iterator[str]:
        if self.drifts:
            yield "drift from float32, worst first:"
        elif self.max_drift:
            yield (
                "nothing was compared with float32, because no half-precision value was seen to reach an output, other "
                "than through comparisons, indices or Python's numbers."
            )
        # A row that needs an explanation is never cut.
        shown = max([_MOST_ROWS, *(number for number, row in enumerate(self.drifts, 1) if row.note)])
        yield from map(str, self.drifts[:shown])
        if rest := self.drifts[shown:]:
            yield f"and {len(rest)} more with less drift."

    def _list_of_findings(self) -> Iterator[str]:
        gaps = f", but it could not watch {', or '.join(self._gaps)}" if self._gaps else ""
        if not self.findings:
            yield f"diagnose has no findings{gaps}."
        elif len(self.findings) == 1:
            yield f"diagnose has 1 finding{gaps}:"
        else:
            yield f"diagnose has {len(self.findings)} findings, the most harmful first{gaps}:"
        for number, finding in enumerate(self.findings, 1):
            yield f"{number}. {finding.heading} (see above)" if finding in self._printed else f"{number}. {finding}"


def as_fault(symptom: Symptom) -> events.Fault:
    """Word a symptom, in the form that the audit log takes."""
    message, sizes = sentences.for_symptom(symptom)
    fix = fixes_by_hand.for_symptom(symptom)
    diagnostic = events.Diagnostic("finding", symptom.operator, symptom.dtype, message, fix, sizes)
    return events.Fault(symptom.kind, symptom.location.site, diagnostic, symptom.location.layer)


def checked_path(path: str | os.PathLike[str]) -> Path:
    if (checked := Path(path).expanduser()).suffix.lower() not in (".html", ".json"):
        raise ValueError(f"a report's name has to end in .html or .json, which {str(path)!r} does not.")
    return checked


def _findings_in(records: Records) -> dict[Hashable, Finding]:
    """Ranks find the same things, and the first to find one stands for the others."""
    shared = {path for each in records.of_type(SharedPaths) for path in each.paths}
    detections = [
        each._replace(symptom=findings.with_models_named(each.symptom, shared)) for each in records.of_type(Detection)
    ]
    blames = [each.symptom.blame for each in detections if isinstance(each.symptom, findings.PrecisionLost)]
    explained = {place.line for each in blames for place in (each.location, each.rounded_at, *each.also_rounded_at)}
    ranked: list[tuple[findings.Harm, float, Hashable, Finding]] = [
        (each.symptom.harm, each.time, each.symptom.key, Finding.of(each))
        for each in detections
        if not (isinstance(each.symptom, _ABOUT_ROUNDING) and each.symptom.location.line in explained)
    ]
    # A patch's warning is about wrong numbers too, so the summary must not say that nothing was found.
    ranked += [
        (findings.Harm.WARNED_OF_BY_A_PATCH, time, fault[:2], Finding._of_fault(fault, None))
        for fault, time in records.of_type(PatchWarning)
    ]
    firsts: dict[Hashable, Finding] = {}
    for *_, key, finding in sorted(ranked, key=lambda each: each[:2]):
        firsts.setdefault(key, finding)
    return firsts


def _drifts_in(records: Records) -> list[DriftRow]:
    """Each place has the worst drift that any process has seen there."""
    worst: dict[findings.Output, OutputDrift] = {}
    for row in sorted(records.of_type(OutputDrift), key=lambda each: each.severity, reverse=True):
        worst.setdefault(row.output, row)
    return [
        DriftRow(sentences.for_output(output), *output.site, row.drift, row.non_finite, sentences.for_excuse(row))
        for output, row in worst.items()
    ]
