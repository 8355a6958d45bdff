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
    from executing import Source

    node = Source.executing(statement).node
    if type(node) not in _MAY_CALL_AN_OPERATOR:
        return None
    parent = node.parent
    return parent if isinstance(parent, ast.Assign) and node in parent.targets else node
