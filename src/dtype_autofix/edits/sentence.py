"""Words edits so that they can be pasted: the new text, and enough of the old one to be unique on its line."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator

from dtype_autofix.core.callsites import CallSite, site_at
from dtype_autofix.edits import syntax
from dtype_autofix.edits.edit import Edit, Splice, splices_of
from dtype_autofix.edits.refused_call import Correction

_LONGEST_QUOTE = 80
_NEXT_WORD, _LAST_WORD = re.compile(r"\s*(?:\w+|[^#\s])"), re.compile(r"(?:\w+|.)\s*$")
_sentences: dict[tuple[Edit, ...], list[tuple[str, CallSite]]] = {}


def of(correction: Correction, site: CallSite) -> str:
    """The same edits always get the same words, so that they are pasted once."""
    if correction.edits not in _sentences:
        _sentences[correction.edits] = list(_phrases(correction))
    phrases = [text if where == site else f"{text} at {where}" for text, where in _sentences[correction.edits]]
    return f"{', and '.join(phrases)}.{_remarks(correction)}"


def _phrases(correction: Correction) -> Iterator[tuple[str, CallSite]]:
    scope, splices = correction.scope, splices_of(correction.edits)
    for number in dict.fromkeys(each.start[0] for each in splices):
        line, own = scope.lines[number - 1], [each for each in splices if each.start[0] == number]
        left, right = _unique(line, *_window(correction, number))
        new = _spliced(line[:right], own)[left:]
        yield f"write `{new}` in place of `{line[left:right]}`", site_at(scope.file, number)


def _window(correction: Correction, number: int) -> tuple[int, int]:
    """A call is quoted whole, unless an earlier edit lies in it: once that has been pasted, the text is gone."""
    scope = correction.scope
    line, (start, end) = scope.lines[number - 1], syntax.span_of(scope.node, scope.lines)
    spans = [(edit.start, edit.end) for edit in correction.edits]
    earlier = [edit for edits in _sentences for edit in edits if edit.file == scope.file]
    is_intact = not any(start <= edit.start and edit.end <= end for edit in earlier)
    if is_intact and start[0] == end[0] and end[1] - start[1] <= _LONGEST_QUOTE:
        spans.append((start, end))
    keywords = [each.node.parent for each in correction.blamed if isinstance(each.node.parent, ast.keyword)]
    spans += [span for each in keywords if (span := syntax.span_of(each, scope.lines))[0][0] == span[1][0]]
    columns = [column for span in spans for row, column in span if row == number]
    if any(first[0] < number == last[0] for first, last in spans):
        columns.append(len(line) - len(line.lstrip()))
    return min(columns), max(columns)


def _unique(line: str, left: int, right: int) -> tuple[int, int]:
    """A single word gets a neighbour, since another edit may bring that word into the line."""
    grows_left = False
    while (line.count(text := line[left:right]) > 1 or re.fullmatch(r"\w*", text)) and text != line.strip():
        before, after = _LAST_WORD.search(line[:left].lstrip()), _NEXT_WORD.match(line[right:].rstrip())
        if before and (grows_left or not after):
            left -= len(before[0])
        elif after:
            right += len(after[0])
        else:
            break
        grows_left = not grows_left
    return left, right


def _spliced(line: str, splices: list[Splice]) -> str:
    for splice in reversed(splices):
        rest = line[splice.end[1] :] if splice.end[0] == splice.start[0] else ""
        line = f"{line[: splice.start[1]]}{splice.text}{rest}"
    return line


def _remarks(correction: Correction) -> str:
    remarks = " Also import torch." if any(edit.needs_torch for edit in correction.edits) else ""
    if not correction.blamed:
        return f"{remarks} That casts the loss's weights."
    by_position = [each for each in correction.blamed if each.name and not isinstance(each.node.parent, ast.keyword)]
    is_a_librarys_model = not type(correction.layer).__module__.startswith(("torch.", "builtins"))
    if by_position and is_a_librarys_model:
        names = " and ".join(dict.fromkeys(each.name for each in by_position))
        return f"{remarks} That is the {names} of {type(correction.layer).__name__}."
    return remarks
