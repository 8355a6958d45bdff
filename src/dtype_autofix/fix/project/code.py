"""Parses the project's files, and tells which of their statements have run."""

from __future__ import annotations

import ast
import contextlib
import itertools
import json
import os
import re
import warnings
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from importlib.util import decode_source
from pathlib import Path
from typing import Any

from dtype_autofix.core.callsites import CallSite
from dtype_autofix.edits import syntax
from dtype_autofix.edits.edit import Edit
from dtype_autofix.source import flow_order, ownership
from dtype_autofix.source.expressions import last_name

_MOST_BYTES, _MOST_FILES = 2 * 2**20, 200_000
_LEAVE_A_BLOCK = (ast.Return, ast.Continue, ast.Break)


class ProjectCode:
    def __init__(
        self, folder: Path, edited: Mapping[Path, bytes], ran: Iterable[CallSite], ended_at: Iterable[CallSite]
    ) -> None:
        """`ran` has lines that called torch, and `ended_at` the stack as an error or `--steps` ended the run."""
        self.trees: dict[Path, ast.Module] = {}
        self.other_words: set[str] = set()
        """Those of notebooks, and of files that this Python cannot parse."""
        self._lines: dict[Path, list[str]] = {}
        self._ran, self._ended_at = lines_by_file(ran), lines_by_file(ended_at)
        paths = _source_files(folder)
        self.is_whole = paths is not None and all(path.is_relative_to(folder) for path in self._ran)
        """False for a project that is too large to read, or that code outside its folder has called."""
        for path in (paths or ()) if self.is_whole else ():
            with contextlib.suppress(OSError):
                self._read(path, edited.get(path) or path.read_bytes())
        self.unrun: set[ast.stmt] = set()
        """The statements that are not known to have run."""
        self.conditional: set[ast.stmt] = set()
        self._named: set[str] = set()
        """The names in the statements that have run. A function that calls no torch shows no other sign of running."""
        self._mark_all()

    def _read(self, path: Path, source: bytes) -> None:
        if path.suffix == ".ipynb":
            with contextlib.suppress(ValueError, LookupError, TypeError):
                cells = ("".join(cell["source"]) for cell in json.loads(source)["cells"] if cell["cell_type"] == "code")
                self.other_words.update(re.findall(r"\w+", "\n".join(cells)))
            return
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                self.trees[path], self._lines[path] = ast.parse(source), decode_source(source).split("\n")
        except (SyntaxError, ValueError, RecursionError):
            self.other_words.update(re.findall(r"\w+", source.decode(errors="replace")))
            return
        flow_order.with_parents(self.trees[path])

    def nodes(self) -> Iterator[Any]:
        return (node for tree in self.trees.values() for node in ast.walk(tree))

    def node_of(self, edit: Edit) -> Any:
        """The expression that an edit changes, or None if its file has not been read."""
        if (path := Path(edit.file).resolve()) not in self.trees:
            return None
        on_the_line = (each for each in ast.walk(self.trees[path]) if isinstance(each, ast.expr))
        spans = {
            each: syntax.span_of(each, self._lines[path])
            for each in on_the_line
            if each.lineno <= edit.end[0] and edit.start[0] <= (each.end_lineno or 0)
        }
        inside = [each for each, (start, end) in spans.items() if edit.start <= start and end <= edit.end]
        around = [each for each, (start, end) in spans.items() if start <= edit.start and edit.end <= end]
        return next(iter(inside[:1] + around[-1:]), None)

    def _mark_all(self) -> None:
        known = -1
        while known != len(self._named):
            known = len(self._named)
            self.unrun.clear()
            for path, tree in self.trees.items():
                module = path.parent.name if path.stem == "__init__" else path.stem
                self._mark(path, tree.body, path in self._ran or f"{module}.py" in self._named, is_conditional=False)

    def _mark(self, path: Path, block: list[Any], has_run: bool, is_conditional: bool) -> None:
        ran = self._ran.get(path, ())
        for index, statement in enumerate(block):
            self.conditional.update([statement] * is_conditional)
            if has_run:
                self._named.update(_names_in(statement))
            else:
                self.unrun.add(statement)
            for inner, is_a_branch in _blocks_of(statement):
                # On one line with its `if`, a block cannot be told from a test that calls torch.
                is_a_branch &= "__main__" not in ast.dump(getattr(statement, "test", ast.Pass()))
                is_apart = inner[0].lineno > statement.lineno or not is_a_branch
                has_a_sign = is_apart and spans_any(inner[0], inner[-1], ran)
                if type(statement) in flow_order.FUNCTIONS:
                    is_special = statement.name.endswith("__") and hasattr(statement.parent, "name")
                    is_called = (statement.parent if is_special else statement).name in self._named
                    self._mark(path, inner, has_run and (has_a_sign or is_called), is_conditional)
                else:
                    may_be_skipped = is_a_branch or isinstance(statement, (ast.If, ast.For, ast.While))
                    self._mark(
                        path, inner, has_run and (has_a_sign or not may_be_skipped), is_conditional or is_a_branch
                    )
            may_end_here = _may_leave(statement) or spans_any(statement, statement, self._ended_at.get(path, ()))
            if has_run and may_end_here and statement is not block[-1]:
                has_run = spans_any(block[index + 1], block[-1], ran)


def _source_files(folder: Path) -> list[Path] | None:
    """None if there are too many."""
    found, count = [], 0
    for parent, folders, names in os.walk(folder):
        folders[:] = [
            each for each in folders if each[0] != "." and not ownership.is_an_environment(Path(parent, each))
        ]
        found += [Path(parent, name) for name in names if name.endswith((".py", ".ipynb"))]
        if (count := count + len(names)) > _MOST_FILES:
            return None
    found = [path for path in found if path.is_file() and not path.is_symlink()]
    return found if sum(path.stat().st_size for path in found if path.suffix == ".py") <= _MOST_BYTES else None


def lines_by_file(sites: Iterable[CallSite]) -> dict[Path, set[int]]:
    by_name = defaultdict(set)
    for site in sites:
        by_name[site.file].add(site.line)
    lines: defaultdict[Path, set[int]] = defaultdict(set)
    for name, numbers in by_name.items():
        if not name.startswith("<"):  # A spawned worker is started with `python -c`.
            lines[Path(name).resolve()] |= numbers
    return dict(lines)


def spans_any(first: Any, last: Any, lines: Collection[int]) -> bool:
    return any(first.lineno <= line <= last.end_lineno for line in lines)


def _blocks_of(statement: Any) -> Iterator[tuple[list[Any], bool]]:
    """Yield the statement's blocks, each with whether it runs only under a condition."""
    blocks = [
        (getattr(statement, "body", []), isinstance(statement, ast.If)),
        (getattr(statement, "finalbody", []), False),
    ]
    clauses = itertools.chain(getattr(statement, "handlers", ()), getattr(statement, "cases", ()))
    branches = [getattr(statement, "orelse", []), *(each.body for each in clauses)]
    return (pair for pair in (*blocks, *((each, True) for each in branches)) if pair[0])


def _may_leave(statement: Any) -> bool:
    """Whether the statements after it may be skipped, other than by an error."""
    parts = ast.walk(statement) if isinstance(statement, (ast.If, ast.Try)) else ()
    return any(isinstance(each, _LEAVE_A_BLOCK) or last_name(each) in ("exit", "SystemExit") for each in parts)


def _names_in(statement: Any) -> Iterator[str]:
    if isinstance(statement, (ast.Import, ast.ImportFrom)):
        # A function that is imported has not been called yet, so a module's name is marked as one.
        names = [getattr(statement, "module", None) or "", *(alias.name for alias in statement.names)]
        return (f"{part}.py" for name in names for part in name.split("."))
    return map(last_name, flow_order.own_nodes(statement))
