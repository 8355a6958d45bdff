"""Words edits for pasting: the new text, in place of a whole expression that is unique on its line."""

from __future__ import annotations

import ast
import itertools
from collections.abc import Iterator
from typing import Any

from dtype_autofix.core.callsites import CallSite, site_at
from dtype_autofix.edits import syntax
from dtype_autofix.edits.edit import Edit, Splice, splices_of
from dtype_autofix.edits.refused_call import Correction
from dtype_autofix.edits.scope import Scope
from dtype_autofix.source import flow_order

_LONGEST_CALL = 80
_Columns = tuple[int, int]
_phrases_by_edits: dict[tuple[Edit, ...], list[tuple[str, int]]] = {}
"""Each phrase has a line number. The file is looked up each time, since a notebook runs one text as several cells."""


def instructions_for(correction: Correction, site: CallSite) -> str:
    """Word the edits for a notice at `site`. The same edits always get the same words, so they are pasted once."""
    if correction.edits not in _phrases_by_edits:
        _phrases_by_edits[correction.edits] = list(_phrases(correction))
    placed = [(text, site_at(correction.scope.file, line)) for text, line in _phrases_by_edits[correction.edits]]
    phrases = [text if where == site else f"{text} at {where}" for text, where in placed]
    return f"{', and '.join(phrases)}.{_remarks(correction)}"


def _phrases(correction: Correction) -> Iterator[tuple[str, int]]:
    scope = correction.scope
    on_one_line = [edit for edit in correction.edits if edit.start[0] == edit.end[0]]
    for number in sorted({edit.start[0] for edit in on_one_line}):
        line, edits = scope.lines[number - 1], [edit for edit in on_one_line if edit.start[0] == number]
        left, right = _quote(scope, number, (min(each.start[1] for each in edits), max(each.end[1] for each in edits)))
        yield f"write `{_spliced(line[:right], splices_of(edits))[left:]}` in place of `{line[left:right]}`", number
    for edit in sorted(set(correction.edits) - set(on_one_line)):
        old = ast.unparse(ast.parse(f"({edit.old}\n)"))
        new = edit.before if edit.replaces else f"{edit.before}{old}{edit.after}"
        yield f"change `{old}`, which spans several lines, to `{new}`", edit.start[0]


def _quote(scope: Scope, number: int, edited: _Columns) -> _Columns:
    """Choose the text around the edited columns: the call if it is short, and otherwise the least that can be found."""
    line = scope.lines[number - 1]
    earlier = [edit for edits in _phrases_by_edits for edit in edits if edit.file == scope.file]
    earlier = [edit for edit in earlier if edit.start[0] == edit.end[0] == number]
    pasted, call = _spliced(line, splices_of(earlier)), _columns_of(scope, number, scope.node, scope.node)

    def rank(columns: _Columns) -> tuple[int, ...]:
        text = line[slice(*columns)]
        # Once an earlier edit has been pasted, the text around it is gone. Another edit may bring in any single word.
        is_gone = any(columns[0] <= edit.start[1] and edit.end[1] <= columns[1] for edit in earlier)
        is_a_short_call = columns == call and len(text) <= _LONGEST_CALL
        return (
            is_gone,
            pasted.count(text) > 1,
            line.count(text) > 1,
            text.isidentifier(),
            not is_a_short_call,
            len(text),
        )

    wholes = (each for each in _whole_parts(scope, number) if each and each[0] <= edited[0] and edited[1] <= each[1])
    return min([*wholes, edited], key=rank)


def _whole_parts(scope: Scope, number: int) -> Iterator[_Columns | None]:
    """Yield the spans of each expression, of each run of a call's arguments, and of a statement with no body."""
    statement = next(each for each in (scope.node, *flow_order.ancestors(scope.node)) if isinstance(each, ast.stmt))
    for node in flow_order.own_nodes(statement):
        if isinstance(node, (ast.expr, ast.keyword, ast.stmt)) and not list(flow_order.statements_in(node)):
            yield _columns_of(scope, number, node, node)
        if isinstance(node, ast.Call) and node.lineno < (node.end_lineno or 0):
            runs = itertools.combinations([*node.args, *node.keywords], 2)
            yield from (_columns_of(scope, number, *run) for run in runs)


def _columns_of(scope: Scope, number: int, first: Any, last: Any) -> _Columns | None:
    """The columns from the start of one node to the end of another. None unless both are on this line."""
    start, end = syntax.span_of(first, scope.lines)[0], syntax.span_of(last, scope.lines)[1]
    return (start[1], end[1]) if start[0] == end[0] == number else None


def _spliced(line: str, splices: list[Splice]) -> str:
    for splice in reversed(splices):
        line = f"{line[: splice.start[1]]}{splice.text}{line[splice.end[1] :]}"
    return line


def _remarks(correction: Correction) -> str:
    """Say what an edit does not show by itself: a missing import, or which argument it casts."""
    remarks = " Also import torch." if any(edit.needs_torch for edit in correction.edits) else ""
    if not correction.odd_arguments:
        return f"{remarks} That casts the loss's weights."
    by_position = [
        each for each in correction.odd_arguments if each.name and not isinstance(each.node.parent, ast.keyword)
    ]
    is_a_librarys_model = not type(correction.layer).__module__.startswith(("torch.", "builtins"))
    if by_position and is_a_librarys_model:
        names = " and ".join(dict.fromkeys(each.name for each in by_position))
        return f"{remarks} That is the {names} of {type(correction.layer).__name__}."
    return remarks
