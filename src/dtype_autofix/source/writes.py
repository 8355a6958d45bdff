"""Reads from a statement what it changes in place."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from typing import Any

from dtype_autofix.source import flow_order
from dtype_autofix.source.expressions import last_name

VIEW_METHODS = frozenset(
    [
        *("reshape", "ravel", "flatten", "view", "squeeze", "unsqueeze", "transpose", "permute", "swapaxes", "t"),
        *("contiguous", "detach", "cpu", "numpy"),
    ]
)
VIEW_ATTRIBUTES = frozenset(["T", "mT", "real", "imag", "data"])
_GIVE_WEIGHTS = ("parameters", "named_parameters")
_CHANGE_WEIGHTS = ("step", "load_state_dict")


def targets_of(statement: Any) -> Iterator[Any]:
    """The expressions whose memory is written to, also by a function of the same file that the statement calls."""
    for node in flow_order.own_nodes(statement):
        yield from written_by(node)
        if isinstance(node, ast.Call) and (function := _definition_of(node)):
            parameters = [each.arg for each in function.args.args]
            given = [node.func.value, *node.args] if isinstance(node.func, ast.Attribute) else node.args
            arguments = dict(zip(parameters, given))
            for root in (root_of(target) for each in ast.walk(function) for target in written_by(each)):
                if root is not None:
                    yield arguments.get(ast.unparse(root), root)


def written_by(node: Any) -> Iterator[Any]:
    if isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store):
        yield node.value
    elif isinstance(node, ast.AugAssign):
        yield node.target
    elif isinstance(node, ast.Call):
        name, receiver = last_name(node.func), getattr(node.func, "value", None)
        yield from (each.value for each in node.keywords if each.arg == "out")
        if receiver and name.endswith("_") and not name.endswith("__") and name != "requires_grad_":
            is_a_function = ast.unparse(receiver).split(".")[-1] in ("torch", "init")
            yield from node.args[:1] if is_a_function else [receiver]
        elif receiver and name in _CHANGE_WEIGHTS:  # A scaler is given the optimizer.
            yield from [receiver, *(node.args[:1] if name == "step" else [])]


def _definition_of(call: Any) -> Any:
    """For a call of a plain name, or of a method of `self`."""
    if isinstance(call.func, ast.Attribute) and last_name(call.func.value) != "self":
        return None
    scopes = (each for each in flow_order.ancestors(call) if hasattr(each, "name") or isinstance(each, ast.Module))
    functions = (each for scope in scopes for each in scope.body if isinstance(each, flow_order.FUNCTIONS))
    return next((each for each in functions if each.name == last_name(call.func)), None)


def root_of(node: Any) -> Any:
    """The variable or attribute that the expression is a view of, or None for a new value."""
    if isinstance(node, ast.Subscript) or (isinstance(node, ast.Attribute) and node.attr in VIEW_ATTRIBUTES):
        return root_of(node.value)
    if isinstance(node, ast.Call) and getattr(node.func, "attr", "") in (*VIEW_METHODS, *_GIVE_WEIGHTS):
        return root_of(node.func.value)  # type: ignore[attr-defined]
    return node if isinstance(node, (ast.Name, ast.Attribute)) else None
