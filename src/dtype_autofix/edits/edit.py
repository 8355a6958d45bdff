"""An edit of one expression, and the text that a set of them makes of a file."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

Point = tuple[int, int]
"""A line, counted from 1, and the number of characters before the point on it."""


class Edit(NamedTuple):
    """Text to put around an expression. That is not rewritten, so edits can lie inside each other."""

    file: str
    start: Point
    end: Point
    old: str
    before: str
    after: str
    replaces: bool = False
    """Whether `before` takes the place of the old text."""
    needs_torch: bool = False
    """Whether the file has yet to import torch."""

    def is_inside(self, other: Edit) -> bool:
        return self != other and other.start <= self.start and self.end <= other.end


class Splice(NamedTuple):
    start: Point
    end: Point
    text: str


def splices_of(edits: Iterable[Edit]) -> list[Splice]:
    """Turn edits into insertions and replacements, in the order of the text. One inside a replaced text is lost."""
    edits = set(edits)
    replaced = [each for each in edits if each.replaces]
    kept = [each for each in edits if each.replaces or not any(_is_lost_in(other, each) for other in replaced)]
    outer_first = sorted(kept, key=lambda each: (each.start, -each.end[0], -each.end[1], each.replaces, each))
    closings = [Splice(each.end, each.end, each.after) for each in reversed(outer_first)]
    openings = [Splice(each.start, each.end if each.replaces else each.start, each.before) for each in outer_first]
    return sorted((each for each in (*closings, *openings) if each.text), key=lambda each: each.start)


def _is_lost_in(replaced: Edit, edit: Edit) -> bool:
    return edit.is_inside(replaced) and (edit.start, edit.end) != (replaced.start, replaced.end)


def text_between(lines: Sequence[str], start: Point, end: Point) -> str:
    """The text between two points of `lines`, which have no line ends."""
    chosen = list(lines[start[0] - 1 : end[0]]) or [""]
    chosen[-1] = chosen[-1][: end[1]]
    return "\n".join(chosen)[start[1] :]
