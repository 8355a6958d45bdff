"""Writes a template around an expression of a file. In a template, `{}` stands for that expression."""

from __future__ import annotations

import ast
from collections.abc import Sequence
from typing import Any

from dtype_autofix.edits.edit import Edit, Point, text_between

_TAKE_A_METHOD = (ast.Name, ast.Attribute, ast.Subscript, ast.Call, ast.List, ast.ListComp, ast.Dict, ast.Set)
# Brackets that touch an operand of these are its own, and not those of a call or a tuple.
_OWN_NO_BRACKETS = (ast.Attribute, ast.BinOp, ast.UnaryOp, ast.Compare, ast.keyword, ast.Assign, ast.Return)


def span_of(node: Any, lines: Sequence[str]) -> tuple[Point, Point]:
    """The start and the end of a node in characters. `ast` counts the bytes of UTF-8."""
    ends = (node.lineno, node.col_offset), (node.end_lineno, node.end_col_offset)
    start, end = ((line, len(lines[line - 1].encode()[:size].decode(errors="ignore"))) for line, size in ends)
    return start, end


def edit_of(file: str, lines: Sequence[str], node: Any, template: str) -> Edit | None:
    """Make the edit, or None where a node's span is not its text, as in some f-strings before Python 3.12."""
    start, end = span_of(node, lines)
    if not _is_the_text_of(node, text := text_between(lines, start, end)):
        return None
    # A generator's brackets may be those of the call that it is given to.
    if isinstance(node, ast.GeneratorExp) or _is_printed_as_text(node, lines):
        return None
    before, keeps, after = template.partition("{}")
    if keeps and after[:1] in (".", "[") and not isinstance(node, _TAKE_A_METHOD):
        wider = (start[0], start[1] - 1), (end[0], end[1] + 1)
        is_in_brackets = start[1] > 0 and text_between(lines, *wider) == f"({text})"
        if is_in_brackets and isinstance(getattr(node, "parent", None), _OWN_NO_BRACKETS):
            start, end = wider
        else:
            before, after = f"{before}(", f"){after}"
    return Edit(file, start, end, text_between(lines, start, end), before, after.replace("{}", text), not keeps)


def _is_the_text_of(node: Any, text: str) -> bool:
    try:
        return ast.unparse(ast.parse(f"({text}\n)", mode="eval").body) == ast.unparse(node)
    except SyntaxError:
        return False


def _is_printed_as_text(node: Any, lines: Sequence[str]) -> bool:
    """Whether an edit would change what the program prints, as in f"{loss=}"."""
    while parent := getattr(node, "parent", None):
        if isinstance(parent, ast.FormattedValue) and node is parent.value:
            line, column = span_of(node, lines)[1]
            return lines[line - 1][column:].lstrip(" )").startswith("=")
        node = parent
    return False
