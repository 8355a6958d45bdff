"""The report as a page with no script and no network. page.html has the layout, and escapes all that it is given."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jinja2

from dtype_autofix.core.callsites import CallSite
from dtype_autofix.output import text
from dtype_autofix.recording.records import Stopped
from dtype_autofix.reports import charts, layer_rows, sentences
from dtype_autofix.reports.excerpts import Excerpt

_IN_PLAIN_WORDS = {
    "overflow": "A number overflows",
    "nan": "A NaN arises",
    "precision_lost": "Precision is lost",
    "zero_constant": "A small constant is rounded to 0",
    "whole_numbers_rounded": "Whole numbers are rounded",
    "updates_lost": "Updates are rounded away",
    "dtype_origin": "A dtype does not fit",
}


def render(report: Any, excerpts: Mapping[CallSite, Excerpt], stop: Stopped | None, is_a_document: bool) -> str:
    environment = jinja2.Environment(
        autoescape=True, trim_blocks=True, lstrip_blocks=True, undefined=jinja2.StrictUndefined
    )
    environment.filters.update(short=_short, size=layer_rows.size_in_words, percent=charts.percent)
    too_large = [each for each in report.layers if each.is_too_large_for_float16]
    return environment.from_string(Path(__file__).with_suffix(".html").read_text(encoding="utf-8")).render(
        report=report,
        is_a_document=is_a_document,
        verdict=_verdict(report, len(too_large)),
        stopped_after=stop and sentences.for_a_count(stop),
        excerpts=excerpts,
        too_large=too_large,
        sizes=charts.of_sizes(report.layers),
        drifts=report.max_drift and charts.of_drifts(report.layers, report.max_drift),
        layout=charts,
        site=CallSite,
    )


def _short(value: object) -> str:
    """Paths start at the current folder, or at the library's name."""
    words = text.for_terminal(str(value)).split(" ")
    return " ".join(
        "(" * word.startswith("(") + word.rpartition("site-packages/")[2] if "site-packages/" in word else word
        for word in words
    )


def _verdict(report: Any, too_large: int) -> str:
    if not report.was_watched:
        return "Nothing was watched."
    if report.findings:
        worst, others = report.findings[0], len(report.findings) - 1
        what = _IN_PLAIN_WORDS.get(worst.kind, f"There is a finding of {worst.kind}")
        more = f", and {others} more finding{'s follow' if others > 1 else ' follows'}" if others else ""
        return f"{what}{f' in {worst.layer}' if worst.layer else ''} at {worst.sites[0]}{more}."
    remarks = [
        *[f"float16 could not hold the output of {too_large} layer{'s' * (too_large > 1)}"] * bool(too_large),
        *["a part of the program could not be watched"] * bool(report.unwatched),
    ]
    return f"No findings, but {' and '.join(remarks)}." if remarks else "No findings."
