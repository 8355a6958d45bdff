"""What can be read and written at the expression that a frame of the user's is running."""

from __future__ import annotations

import ast
import sys
from types import FrameType
from typing import Any

from dtype_autofix.edits import syntax
from dtype_autofix.edits.edit import Edit, text_between
from dtype_autofix.source import expressions, lookups, stack
from dtype_autofix.source.statements import Statement


class Scope:
    """The running expression of one frame. It holds the frame's variables, so it must not be kept."""

    def __init__(self, frame: FrameType) -> None:
        statement, code = Statement.of(frame), frame.f_code
        self.line, self.instruction = frame.f_lineno, frame.f_lasti
        self.file, self.lines = code.co_filename, expressions.lines_of(statement)
        self.node = expressions.running_in(statement) or expressions.node_in(statement)
        self.locals = stack.variables_of(frame)
        hidden = dict.fromkeys([*code.co_varnames, *code.co_cellvars, *code.co_freevars], lookups.UNKNOWN)
        self.variables = {**frame.f_globals, **hidden, **self.locals}

    def value_of(self, node: Any) -> Any:
        return lookups.value_of(node, self.variables)

    def text_of(self, node: Any) -> str:
        """The source of a node, on one line."""
        text = text_between(self.lines, *syntax.span_of(node, self.lines))
        return ast.unparse(node) if "\n" in text else text

    def edit(self, node: Any, template: str, dtype: str = "") -> Edit | None:
        """Put a template around a node. It may hold `{dtype}`, which is given as code, and `{torch}`, the module."""
        if template.count("{}") > 1 and self.value_of(node) is lookups.UNKNOWN:  # It would be computed twice.
            return None
        return self.wrap(node, template.replace("{dtype}", dtype))

    def wrap(self, node: Any, template: str) -> Edit | None:
        """Like `edit`, for a template that has no `{dtype}`, and that runs the node only once."""
        name = next((name for name, value in self.variables.items() if value is sys.modules["torch"]), None)
        needs_torch = name is None and "{torch}" in template
        if needs_torch and "torch" in self.variables:
            return None
        edit = syntax.edit_of(self.file, self.lines, node, template.replace("{torch}", name or "torch"))
        return edit and edit._replace(needs_torch=needs_torch)
