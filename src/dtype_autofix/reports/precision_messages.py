"""The sentences and the table of `fix --precision`."""

from __future__ import annotations

from collections.abc import Iterator

from dtype_autofix.core.callsites import CallSite
from dtype_autofix.fix.precision.search import EditDropped, Shortfall
from dtype_autofix.fix.records import ModelWeights
from dtype_autofix.fix.rounds import Source
from dtype_autofix.reports.report import DriftRow, Finding, Report

_SHORTFALLS = {
    Shortfall.NEW_ERROR: "brought a new error",
    Shortfall.FINDING_REMAINS: "did not mend it",
    Shortfall.NEW_REPAIR: "needed a repair that no edit mends",
    Shortfall.NEW_FINDING: "brought a finding that no edit mends",
    Shortfall.NO_LONGER_HALF: "took the model out of half precision",
    Shortfall.FAR_FROM_THE_SHADOWS: "left the outputs far from the first run's float32 shadows",
}
_MOST_ROWS = 10


def for_a_dropped_edit(event: EditDropped) -> str:
    symptom = event.symptom
    return (
        f"dropped an edit for the {symptom.kind} at {symptom.location.site}, since it {_SHORTFALLS[event.shortfall]}."
    )


def report_of(source: Source, max_drift: float) -> Report:
    (report := Report(max_drift)).complete(source.run.records)
    return report


def findings_left(report: Report) -> list[Finding]:
    """A repair that is left is listed by itself."""
    return [each for each in report.findings if each.kind != "dtype_origin"]


def summary(first: Source, last: Source, max_drift: float, has_run_out: bool) -> Iterator[str]:
    before, after = report_of(first, max_drift), report_of(last, max_drift)
    left = findings_left(after)
    if last.texts:
        yield from (f"found {each.heading}: {each.message}" for each in findings_left(before))
        yield from _drift_table(before, after, last)
        halves = {each.layer for each in before.layers if each.dtype.endswith("16")}
        if wide := [each.layer for each in after.layers if each.layer in halves and each.dtype == "float32"]:
            yield f"{wide[0]}{f' and {len(wide) - 1} more layers' if wide[1:] else ''} will now return float32."
        yield from _share_of_the_weights(first, last)
    why = "the runs were used up before an edit mended" if has_run_out else "no local edit mends"
    yield from (f"{why} this: {finding}" for finding in left)
    if any(each.dtype == "float16" for each in left):
        yield "the model may need bfloat16 or float32 as a whole, and a loss with small gradients needs a GradScaler."
    yield from after.unwatched if after.was_watched else ()


def _drift_table(before: Report, after: Report, last: Source) -> Iterator[str]:
    now = {(row.what, last.lines.old_site(CallSite(row.file, row.line))): row for row in after.drifts}
    if before.drifts:
        yield "drift from float32, before and after the edits:"
    for row in before.drifts[:_MOST_ROWS]:
        site = CallSite(row.file, row.line)
        yield f"{_drift_in_words(row):>13} {_drift_in_words(now.get((row.what, site))):>13}  {row.what} at {site}"
    if rest := before.drifts[_MOST_ROWS:]:
        yield f"and {len(rest)} more that had less drift."


def _drift_in_words(row: DriftRow | None) -> str:
    """An output that nothing has rounded has no row."""
    if row is None:
        return "none seen"
    return f"{row.non_finite:.0%} inf/NaN" if row.non_finite else f"{row.drift or 0:,.2%}"


def _share_of_the_weights(first: Source, last: Source) -> Iterator[str]:
    old, new = (
        {each[:2]: each.in_float32 for each in source.run.records.of_type(ModelWeights)} for source in (first, last)
    )
    for (model, total), count in new.items():
        if widened := count - old.get((model, total), count):
            yield f"{widened / total:.1%} of the weights of {model} have become float32."
