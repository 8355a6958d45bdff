"""Reads the lines of source around a finding."""

from __future__ import annotations

import linecache
import textwrap

from dtype_autofix.core import callsites
from dtype_autofix.core.callsites import CallSite

Excerpt = list[tuple[int, str]]
_LINES_AROUND, _LONGEST_LINE = 3, 400


def around(site: CallSite) -> Excerpt:
    """Each line with its number. It is empty where the source is not at hand."""
    linecache.checkcache(file := callsites.file_behind(site))
    lines, first = linecache.getlines(file), max(site.line - _LINES_AROUND, 1)
    if not 0 < site.line <= len(lines):
        return []
    chosen = textwrap.dedent("".join(lines[first - 1 : site.line + _LINES_AROUND]).expandtabs(4)).rstrip("\n")
    return [(number, line[:_LONGEST_LINE]) for number, line in enumerate(chosen.split("\n"), first)]
