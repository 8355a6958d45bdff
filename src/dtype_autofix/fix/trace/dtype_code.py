"""Writes code for the dtype of an expression, without running a part of the program a second time."""

from __future__ import annotations

import ast
import re
from typing import Any

import torch

from dtype_autofix.edits.scope import Scope
from dtype_autofix.source import flow_order

_METHODS_THAT_KEEP_THE_DTYPE = """
    T mT data t detach clone cpu cuda contiguous reshape flatten squeeze unsqueeze transpose permute movedim swapaxes
    expand expand_as repeat repeat_interleave flip roll narrow tril triu relu masked_fill gather index_select
"""
_HAS_AN_EFFECT = re.compile(r"rand|dropout|normal|bernoulli|multinomial|poisson|gumbel|rrelu|load|save|_$|^backward$")
_PLAIN_NODES = (
    *(ast.Name, ast.Constant, ast.Attribute, ast.Subscript, ast.Slice, ast.Tuple, ast.List, ast.keyword),
    *(ast.BinOp, ast.UnaryOp, ast.Compare, ast.operator, ast.unaryop, ast.cmpop, ast.expr_context),
)
_LONGEST_TO_REPEAT = 50


def of(scope: Scope, node: Any) -> str:
    """Such as `x.dtype` for `x[0].permute(1, 0)`. It is "" if only running the expression again would tell."""
    while inner := _with_the_same_dtype(node):
        node = inner
    if not can_be_repeated(scope, node):
        return ""
    text = scope.text_of(node)
    return (
        f"{text}.dtype" if isinstance(node, (ast.Name, ast.Attribute, ast.Subscript, ast.Call)) else f"({text}).dtype"
    )


def _with_the_same_dtype(node: Any) -> Any:
    """The operand that an expression takes its dtype from, whatever that is."""
    if isinstance(node, ast.UnaryOp) and not isinstance(node.op, ast.Not):
        return node.operand
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.MatMult):  # Outside autocast, it takes no mix.
        return node.left
    if isinstance(node, ast.Subscript):  # A list or a dictionary is not indexed like this.
        has_a_slice = any(isinstance(each, ast.Slice) for each in getattr(node.slice, "elts", ()))
        return node.value if has_a_slice or re.search(r"\bNone\b|\.\.\.", ast.unparse(node.slice)) else None
    method = node.func if isinstance(node, ast.Call) else node
    if not isinstance(method, ast.Attribute) or (method is node) != (method.attr in ("T", "mT")):
        return None
    is_a_reshape = method.attr == "view" and (len(node.args) > 1 or ast.unparse(node).endswith("(-1)"))
    is_of_the_module = ast.unparse(method.value) in ("torch", "F", "th")
    return (
        method.value
        if (is_a_reshape or method.attr in _METHODS_THAT_KEEP_THE_DTYPE.split()) and not is_of_the_module
        else None
    )


def can_be_repeated(scope: Scope, node: Any) -> bool:
    """Whether an expression is short, cheap and has no effect."""
    parts = list(ast.walk(node))
    if len(scope.text_of(node)) > _LONGEST_TO_REPEAT or any(isinstance(each, ast.MatMult) for each in parts):
        return False
    return all(isinstance(each, _PLAIN_NODES) or _is_a_plain_method_call(scope, each) for each in parts)


def _is_a_plain_method_call(scope: Scope, node: Any) -> bool:
    if not (isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute)):
        return False
    name, owner = node.func.attr, scope.value_of(node.func.value)
    is_torchs = owner is torch or (hasattr(torch.Tensor, name) and not isinstance(owner, torch.nn.Module))
    return is_torchs and not _HAS_AN_EFFECT.search(name)


def is_surely_a_tensor(node: Any) -> bool:
    """Whether an expression that has given a tensor cannot give None or a number another time."""
    if isinstance(node, ast.Name):
        function = next((each for each in flow_order.ancestors(node) if isinstance(each, flow_order.FUNCTIONS)), None)
        parts: list[Any] = list(ast.walk(function)) if function else []
        is_a_parameter = any(isinstance(each, ast.arg) and each.arg == node.id for each in parts)
        stores = [each for each in parts if getattr(each, "id", "") == node.id and isinstance(each.ctx, ast.Store)]
        values = [each.parent.value if isinstance(each.parent, ast.Assign) else None for each in stores]
        return bool(values) and not is_a_parameter and all(map(_computes_a_tensor, values))
    return _computes_a_tensor(node)


def _computes_a_tensor(node: Any) -> bool:
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
        return hasattr(torch.Tensor, node.func.attr) or ast.unparse(node.func.value) == "torch"
    is_a_slice = isinstance(node, ast.Subscript) and isinstance(node.slice, (ast.Slice, ast.Tuple))
    return is_a_slice or isinstance(node, (ast.BinOp, ast.UnaryOp, ast.Compare))
