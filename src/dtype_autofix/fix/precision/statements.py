"""One of the user's files, with what a run has recorded of its statements, and the edits that add whole lines to it."""

from __future__ import annotations

import ast
from collections.abc import Container, Iterable, Sequence
from importlib.util import decode_source
from typing import Any

from dtype_autofix.edits import syntax
from dtype_autofix.edits.edit import Edit, text_between
from dtype_autofix.fix.records import CallResult, Lookup, StatementRan
from dtype_autofix.recording.sinks import Records
from dtype_autofix.source import flow_order

HALVES = ("float16", "bfloat16")


class RunFile:
    def __init__(self, name: str, source: bytes, records: Records) -> None:
        self.name, self.lines, self.tree = name, decode_source(source).split("\n"), ast.parse(source)
        flow_order.with_parents(self.tree)
        self._ran = [each for each in records.of_type(StatementRan) if each.site.file == name]
        self._results = [each for each in records.of_type(CallResult) if each.call.site.file == name]
        imports = (alias for each in self.tree.body if isinstance(each, ast.Import) for alias in each.names)
        names = (
            each.asname or "torch"
            for each in imports
            if each.name == "torch" or (each.name.startswith("torch.") and not each.asname)
        )
        self._torch = next(names, None)

    def statement_at(self, line: int) -> Any:
        """The innermost statement, or None."""
        around = [each for each in ast.walk(self.tree) if isinstance(each, ast.stmt) and _has_line(each, line)]
        return around[-1] if around else None

    def runs_of(self, statement: ast.stmt) -> list[StatementRan]:
        return [each for each in self._ran if each.site.line == statement.lineno]

    def lookups_in(self, statement: ast.stmt) -> dict[str, Lookup]:
        """By their code. One that has had a half dtype has that."""
        lookups = (lookup for each in self.runs_of(statement) for lookup in each.lookups)
        return {each.code: each for each in sorted(lookups, key=lambda each: each.dtype in HALVES)}

    def results_of(self, statement: Any) -> list[CallResult]:
        """Those of its last call, which gives its value."""
        own = [each for each in self._results if _has_line(statement, each.call.site.line)]
        last = list(dict.fromkeys(each.call for each in own))[-1:]
        return [each for each in own if each.call in last]

    def wrap(self, node: Any, template: str) -> Edit | None:
        edit = syntax.edit_of(self.name, self.lines, node, template.replace("{torch}", self._torch or "torch"))
        return edit and edit._replace(needs_torch="{torch}" in template and not self._torch)

    def surround(
        self, statements: Sequence[Any], before: Iterable[str], after: Iterable[str] = (), indented: int | None = None
    ) -> list[Edit]:
        """Put lines around statements, in which `{step}` is one level of indentation.

        With `indented`, the statements go one level deeper, and so do the lines of `before` from that one on.
        """
        first, last = (
            min(each.lineno for each in (statements[0], *getattr(statements[0], "decorator_list", ()))),
            statements[-1].end_lineno,
        )
        indent = self.lines[first - 1][: statements[0].col_offset]
        step = "\t" if any(line.startswith("\t") for line in self.lines) else "    "
        header = "".join(
            f"{indent}{step * (indented is not None and number >= indented)}{line}\n" if line else "\n"
            for number, line in enumerate(before)
        )
        trailer = "".join(f"\n{indent}{line}" for line in after)
        texts = [text.replace("{step}", step).replace("{torch}", self._torch or "torch") for text in (header, trailer)]
        start, end = (first, 0), (last, len(self.lines[last - 1]))
        needs_torch = "{torch}" in header + trailer and not self._torch
        edits = [
            Edit(
                self.name,
                start,
                end,
                text_between(self.lines, start, end),
                texts[0] + step * (indented is not None),
                texts[1],
                needs_torch=needs_torch,
            )
        ]
        strings = [
            each for top in statements for each in ast.walk(top) if isinstance(each, (ast.Constant, ast.JoinedStr))
        ]
        for number in range(first + 1, last + 1) if indented is not None else ():
            is_in_a_string = any(each.lineno < number <= (each.end_lineno or 0) for each in strings)
            if (line := self.lines[number - 1]).strip() and not is_in_a_string:
                edits.append(Edit(self.name, (number, 0), (number, len(line)), line, step, ""))
        return edits

    def has_lines_of_its_own(self, statements: Sequence[Any]) -> bool:
        """False after `if x:` or a semicolon, for `elif`, and before a semicolon."""
        line, column = syntax.span_of(statements[-1], self.lines)[1]
        text, offset = self.lines[statements[0].lineno - 1], statements[0].col_offset
        is_followed = self.lines[line - 1][column:].strip()[:1] not in ("", "#")
        return not (text[:offset].strip() or text[offset:].startswith("elif") or is_followed)


def scope_of(node: Any) -> Any:
    """The function around a node, or its module."""
    return next(each for each in flow_order.ancestors(node) if isinstance(each, (*flow_order.FUNCTIONS, ast.Module)))


def simple_statements_in(statements: Iterable[Any]) -> list[Any]:
    """With those in their blocks, in the order of the text."""
    return [each for top in statements for each in (top, *simple_statements_in(flow_order.statements_in(top)))]


def unused_name(wanted: str, taken: Container[str]) -> str:
    """The wanted name, with a number after it if it is taken."""
    return next(each for each in (wanted, *(f"{wanted}_{n}" for n in range(2, 999))) if each not in taken)


def _has_line(statement: Any, line: int) -> bool:
    return statement.lineno <= line <= statement.end_lineno
