"""Applies edits to the bytes of a file. Every byte outside them stays."""

from __future__ import annotations

import ast
import codecs
import io
import tokenize
import warnings
from collections.abc import Collection
from typing import NamedTuple

from dtype_autofix.edits.edit import Edit, Point, Splice, splices_of, text_between


class OtherTextError(Exception):
    """The edits were made for another text."""


class EditedSource(NamedTuple):
    text: bytes
    added_lines: list[int]
    """For each line that has been added, the number of the old line that it stands before."""


def apply(source: bytes, edits: Collection[Edit]) -> EditedSource:
    """Apply edits. It raises SyntaxError or UnicodeError where they cannot be written in this source."""
    mark = codecs.BOM_UTF8 if source.startswith(codecs.BOM_UTF8) else b""
    encoding = tokenize.detect_encoding(io.BytesIO(source).readline)[0].removesuffix("-sig")
    raw = source.removeprefix(mark).splitlines(keepends=True)
    lines = [line.rstrip(b"\r\n").decode(encoding) for line in raw]
    if any(text_between(lines, edit.start, edit.end) != edit.old for edit in edits):
        raise OtherTextError

    def offset(point: Point) -> int:
        return sum(map(len, raw[: point[0] - 1])) + len(lines[point[0] - 1][: point[1]].encode(encoding))

    splices = splices_of(edits)
    if any(edit.needs_torch for edit in edits):
        start = _line_for_the_import(ast.parse(source)), 0
        splices = [Splice(start, start, "import torch\n"), *splices]
    added = sorted(each.start[0] + (each.start[1] > 0) for each in splices for _ in range(each.text.count("\n")))
    line_end = raw[0][len(raw[0].rstrip(b"\r\n")) :].decode() or "\n"
    result = b"".join(raw)
    for splice in sorted(splices, key=lambda each: each.start)[::-1]:
        text = splice.text.replace("\n", line_end).encode(encoding)
        result = result[: offset(splice.start)] + text + result[offset(splice.end) :]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        compile(mark + result, "the edited file", "exec", dont_inherit=True)  # `ast.parse` lets a misplaced := pass.
    return EditedSource(mark + result, added)


def _line_for_the_import(tree: ast.Module) -> int:
    """Find the line of the file's own import from torch, since code above that may set variables which torch reads."""
    body = tree.body[ast.get_docstring(tree) is not None :]
    body = [each for each in body if not (isinstance(each, ast.ImportFrom) and each.module == "__future__")]
    starts_a_line = [each for each in body if each.col_offset == 0]
    for statement in starts_a_line:
        modules = [getattr(statement, "module", None) or alias.name for alias in _names_imported_by(statement)]
        if any(module.partition(".")[0] == "torch" for module in modules):
            return statement.lineno
    first = starts_a_line[0]
    return min(each.lineno for each in (first, *getattr(first, "decorator_list", ())))


def _names_imported_by(statement: ast.stmt) -> list[ast.alias]:
    return statement.names if isinstance(statement, (ast.Import, ast.ImportFrom)) else []
