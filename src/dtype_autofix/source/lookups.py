"""Reads the value of an expression that only looks something up. It runs none of the program's code."""

from __future__ import annotations

import ast
import collections
import inspect
import sys
from collections.abc import Mapping
from typing import Any

from dtype_autofix.core.tensors import is_layer, is_tensor

UNKNOWN: Any = object()


def value_of(node: Any, variables: Mapping[str, Any]) -> Any:
    if isinstance(node, ast.Constant):
        return node.value
    if isinstance(node, ast.Name):
        return variables.get(node.id, UNKNOWN)
    if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub):
        return -value if type(value := value_of(node.operand, variables)) is int else UNKNOWN
    if isinstance(node, ast.Attribute):
        return _attribute(value_of(node.value, variables), node.attr)
    if isinstance(node, ast.Subscript):
        return _item(items_of(value_of(node.value, variables)), value_of(node.slice, variables))
    return UNKNOWN


def _attribute(owner: Any, name: str) -> Any:
    if is_tensor(owner) and name == "dtype":
        return owner.dtype
    for table in (owner._parameters, owner._buffers, owner._modules) if is_layer(owner) else ():
        if name in table:
            return table[name]
    value = inspect.getattr_static(owner, name, UNKNOWN)
    return UNKNOWN if owner is UNKNOWN or inspect.isdatadescriptor(value) else value


def items_of(container: Any) -> Any:
    """A plain list or dict of a container's items, or None. A tokenizer's batch is a UserDict."""
    if is_layer(container):
        nn = sys.modules["torch.nn"]
        if isinstance(container, (nn.Sequential, nn.ModuleList)):
            return list(container._modules.values())
        return container._modules if isinstance(container, nn.ModuleDict) else None
    if isinstance(container, collections.UserDict):
        return container.data
    if isinstance(container, dict):
        return dict(dict.items(container))
    return list(container) if isinstance(container, (list, tuple)) else None


def _item(items: Any, key: Any) -> Any:
    try:
        return items[key] if type(key) in (int, str) else UNKNOWN
    except (LookupError, TypeError):
        return UNKNOWN
