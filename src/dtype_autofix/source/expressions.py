"""Finds the source of a statement, through `executing`. A program that meets no fault never imports that."""

from __future__ import annotations

import ast
from typing import Any

from dtype_autofix.source.statements import Statement

_MAY_CALL_AN_OPERATOR = (ast.Call, ast.BinOp, ast.Subscript, ast.AugAssign)


def tree_of(statement: Statement) -> ast.Module | None:
    """None for code whose source is not at hand, such as that of `python -c`. The tree is shared: do not change it."""
    from executing import Source

    tree = Source.for_frame(statement).tree
    return tree if tree and tree.body else None


def running_in(statement: Statement) -> Any:
    """The expression that is being run, or None. For `x[index] = value` it is the whole statement."""
    node = node_in(statement)
    if type(node) not in _MAY_CALL_AN_OPERATOR:
        return None
    parent = node.parent
    return parent if isinstance(parent, ast.Assign) and node in parent.targets else node


def node_in(statement: Statement) -> Any:
    """Whatever expression is being run, such as an attribute or a comparison, or None."""
    from executing import Source

    return Source.executing(statement).node


def last_name(node: Any) -> str:
    """The last part of a dotted name, or "" for any other expression."""
    return getattr(node, "attr", None) or getattr(node, "id", "")


def lines_of(statement: Statement) -> list[str]:
    from executing import Source

    return Source.for_frame(statement).text.split("\n")
