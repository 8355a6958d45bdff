"""Lists the statements that can run after a given one, in an order in which they can run."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator
from typing import Any

FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_LOOPS = (ast.For, ast.AsyncFor, ast.While)


def from_here_on(statement: Any) -> Iterator[Any]:
    """This statement and the rest of its function. A loop comes twice, since its end is followed by its start."""
    yield from _flattened([statement])
    while type(statement) not in (*FUNCTIONS, ast.ClassDef, ast.Module, ast.Return):
        parent = statement.parent
        yield from _flattened(after(statement) if isinstance(statement, ast.stmt) else [])
        if isinstance(parent, _LOOPS):
            yield from _flattened([parent])
        statement = parent
    if getattr(statement, "name", "") == "__init__":  # Its attributes are there for the other methods, in any order.
        methods = [each for each in statements_in(statement.parent) if isinstance(each, FUNCTIONS)]
        yield from _flattened([each for method in methods * 2 if method is not statement for each in method.body])


def _flattened(statements: Iterable[Any]) -> Iterator[Any]:
    for statement in statements:
        if not isinstance(statement, (*FUNCTIONS, ast.ClassDef)):
            for _ in range(2 if isinstance(statement, _LOOPS) else 1):
                yield statement
                yield from _flattened(statements_in(statement))


def after(statement: Any) -> list[ast.stmt]:
    """Those that follow it in its own block."""
    block = block_of(statement)
    return block[block.index(statement) + 1 :]


def statements_in(node: ast.AST) -> Iterator[Any]:
    """Those one level down."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.stmt):
            yield child
        elif not isinstance(child, ast.expr):  # Handlers and cases hold statements without being one.
            yield from statements_in(child)


def own_nodes(node: ast.AST) -> Iterator[Any]:
    """The node and its parts, without the statements of its body."""
    yield node
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, ast.stmt):
            yield from own_nodes(child)


def ancestors(node: Any) -> Iterator[Any]:
    while node := getattr(node, "parent", None):
        yield node


def statement_of(node: Any) -> Any:
    return next(each for each in ancestors(node) if isinstance(each, ast.stmt))


def block_of(statement: Any) -> list[Any]:
    return next(field for _, field in ast.iter_fields(statement.parent) if type(field) is list and statement in field)


def with_parents(tree: ast.Module) -> ast.Module:
    """Give each node its `parent`, as `executing` does."""
    for node in ast.walk(tree):
        for child in ast.iter_child_nodes(node):
            child.parent = node  # type: ignore[attr-defined]
    return tree
