"""Finds the expression that a frame is running, so that a message can quote the program's own words."""

from __future__ import annotations

import ast
import itertools
import linecache
from types import FrameType
from typing import Any

_MAY_CALL_AN_OPERATOR = (ast.Call, ast.BinOp, ast.Subscript, ast.AugAssign)


def tree_of(frame: FrameType) -> ast.Module | None:
    """None for code whose source is not at hand, such as that of `python -c`."""
    try:
        tree = ast.parse("".join(linecache.getlines(frame.f_code.co_filename, frame.f_globals)))
    except SyntaxError:
        return None
    return tree if tree.body else None


def running_expressions(frame: FrameType, instruction: int, line: int) -> list[Any]:
    """There is at most one from Python 3.11. Earlier releases know only the line, so each one on it may be meant.

    For `x[index] = value` it is the whole statement.
    """
    tree = tree_of(frame)
    everything: list[Any] = list(ast.walk(tree)) if tree else []
    nodes = [node for node in everything if isinstance(node, _MAY_CALL_AN_OPERATOR)]
    nodes = [node for node in nodes if node.lineno <= line <= node.end_lineno]  # type: ignore[operator]
    if hasattr(frame.f_code, "co_positions"):
        _, last_line, start, end = next(itertools.islice(frame.f_code.co_positions(), instruction // 2, None))
        nodes = [node for node in nodes if (node.end_lineno, node.end_col_offset) == (last_line, end)]
        # A method call that spans several lines is placed at the method's name, and not at its own start.
        nodes = [node for node in nodes if node.col_offset == start][:1] or nodes[-1:]
    writes: dict[Any, Any] = {node.targets[0]: node for node in everything if isinstance(node, ast.Assign)}
    return [writes.get(node, node) for node in nodes]
