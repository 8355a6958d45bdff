"""Reads from the calling statement whether its array is at once taken as bytes."""

from __future__ import annotations

import ast
from typing import Any

_ATTRIBUTES_FOR_BYTES = ("tobytes", "tostring", "tofile", "view", "data", "ctypes")
_FUNCTIONS_FOR_BYTES = ("bytes", "bytearray", "memoryview", "frombuffer", "write", "sendall", "b64encode")
_KEEP_THE_DTYPE = ("T", "reshape", "ravel", "flatten", "squeeze", "transpose", "copy")
_CONVERTERS = ("array", "asarray", "ascontiguousarray")


def takes_the_bytes(node: Any) -> bool:
    """`node` is the expression that asked for the array, or None where there is no source."""
    if not (hasattr(node, "func") and (_name_of(node) == "numpy" or _only_converts(node))):
        return False
    while _hands_on(node.parent, node):
        node = node.parent
    return _is_for_bytes(node.parent, node)


def _name_of(call: ast.Call) -> str:
    return getattr(call.func, "attr", None) or getattr(call.func, "id", "")


def _only_converts(call: ast.Call) -> bool:
    """With a dtype of its own, the program has said which bytes it wants."""
    return _name_of(call) in _CONVERTERS and len(call.args) == 1 and all(each.arg != "dtype" for each in call.keywords)


def _hands_on(parent: Any, node: Any) -> bool:
    if isinstance(parent, ast.Call):
        return parent.func is node or _only_converts(parent)
    if isinstance(parent, ast.Attribute):
        return parent.attr in _KEEP_THE_DTYPE
    return isinstance(parent, ast.Subscript) and parent.value is node


def _is_for_bytes(parent: Any, node: Any) -> bool:
    if isinstance(parent, ast.Call):
        return _name_of(parent) in _FUNCTIONS_FOR_BYTES and parent.args[:1] == [node]
    is_text = any(each.arg == "sep" for each in getattr(getattr(parent, "parent", None), "keywords", ()))
    return getattr(parent, "attr", "") in _ATTRIBUTES_FOR_BYTES and not is_text
