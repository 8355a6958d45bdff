"""The edits that would give an expression of the user's another dtype."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from dtype_autofix.core.events import dtype_name
from dtype_autofix.edits import casts, references, refused_call
from dtype_autofix.edits.arguments import Argument
from dtype_autofix.edits.edit import Edit
from dtype_autofix.edits.scope import Scope
from dtype_autofix.numerics import casting

_OPERATORS = (ast.BinOp, ast.UnaryOp, ast.Compare)
_CONSTANT = ("zeros", "ones", "empty", "eye", "zeros_like", "ones_like", "empty_like", "new_zeros", "new_ones")
_CONVERTING = ("tensor", "as_tensor", "asarray", "full", "full_like", "new_tensor", "new_full", "to", "type")
_CASTS = ("double", "float", "int", "short", "long", "byte")


class PossibleCast(NamedTuple):
    """An edit of an expression, before it is known which value that makes. `CandidateEdit` explains the fields."""

    dtype: torch.dtype
    edit: Edit
    model: str = ""
    is_in_a_helper: bool = False


def _plain_targets(dtype: torch.dtype) -> list[torch.dtype]:
    if dtype in casting.IDS:
        return [each for each in (torch.int64, torch.float32, torch.bool) if each is not dtype]
    return [torch.float32] if dtype in (torch.float64, torch.bool, *casting.HALVES) else []


def _halves_for(dtype: torch.dtype) -> tuple[torch.dtype, ...]:
    return casting.HALVES if dtype in (torch.float32, torch.float64) else ()


def is_written_as_a_call_of(scope: Scope, function: str) -> bool:
    """Whether the running expression is this call itself. Python's `sum` and `map` call torch too."""
    node = scope.node
    if isinstance(node, ast.Call):
        name = getattr(scope.value_of(node.func), "__name__", None) or getattr(node.func, "attr", "?")
        return function.endswith(name)
    if isinstance(node, ast.Subscript):
        return function == "__getitem__" and isinstance(node.ctx, ast.Load)
    return isinstance(node, _OPERATORS)


def for_a_result(
    scope: Scope, function: str, dtype: torch.dtype, is_of_integers: bool = False
) -> Iterator[PossibleCast]:
    """Yield the casts of the running expression, whose result has `dtype`."""
    if isinstance(getattr(scope.node, "parent", None), ast.Expr):
        return
    for target in _plain_targets(dtype):
        is_equivalent = casting.loses_precision(dtype, target) or (dtype in casting.IDS and target is torch.int64)
        direct = _with_another_dtype(scope, function, dtype, target, is_equivalent or is_of_integers)
        if edit := direct or scope.edit(scope.node, casts.plain(target)):
            yield PossibleCast(target, edit, is_in_a_helper=_converts_a_parameter(scope.node))
    for half in _halves_for(dtype):
        for name, model in references.models_in_reach(scope):
            if reference := references.dtype_of_model(name, model, half):
                direct = _with_another_dtype(scope, function, dtype, half, True, reference)
                if edit := direct or scope.edit(scope.node, casts.RELATIVE, reference):
                    yield PossibleCast(half, edit, type(model).__name__)


def _converts_a_parameter(node: Any) -> bool:
    """Whether the node is in a helper such as `def to_tensor(array): return torch.from_numpy(array)`."""
    function: Any = node
    while function is not None and not isinstance(function, (ast.FunctionDef, ast.Lambda)):
        function = getattr(function, "parent", None)
    if function is None or (isinstance(function, ast.FunctionDef) and len(function.body) > 2):
        return False
    parameters = {each.arg for each in function.args.args}
    return any(getattr(each, "id", None) in parameters for each in getattr(node, "args", ()))


def _with_another_dtype(
    scope: Scope, function: str, dtype: torch.dtype, target: torch.dtype, is_equivalent: bool, reference: str = ""
) -> Edit | None:
    """Where the expression names its dtype, make the edit that replaces that name.

    `is_equivalent` tells whether converting straight to the target gives the numbers of a second cast.
    """
    call = scope.node
    if function in _CONSTANT or (function in _CONVERTING and is_equivalent):
        for node in (*call.args, *(keyword.value for keyword in call.keywords)):
            if (
                isinstance(node, ast.Attribute)
                and scope.value_of(node) is dtype
                and scope.value_of(node.value) is torch
            ):
                name = "long" if target is torch.int64 else dtype_name(target)
                return scope.edit(node, reference or f"{scope.text_of(node.value)}.{name}")
    if function in _CASTS and is_equivalent and isinstance(call.func, ast.Attribute):
        return _with_another_method(scope, f"to({reference})" if reference else casts.plain(target).removeprefix("{}."))
    return None


def _with_another_method(scope: Scope, method: str) -> Edit | None:
    whole, old = scope.edit(scope.node, "{}"), f"{scope.node.func.attr}()"
    if not (whole and whole.old.endswith(old)):
        return None
    return whole._replace(start=(whole.end[0], whole.end[1] - len(old)), old=old, before=method, replaces=True)


def for_an_argument(scope: Scope, argument: Argument, layer: Any) -> Iterator[PossibleCast]:
    """Yield the casts of one argument of a layer. A half dtype is among them only if the layer has it."""
    dtype = argument.value.dtype
    halves = {weight.dtype for weight in layer.parameters()}
    for target in (*_plain_targets(dtype), *(half for half in _halves_for(dtype) if half in halves)):
        if edit := refused_call.of_an_argument(scope, argument, casts.plain(target), target):
            yield PossibleCast(target, edit)
