"""An operand that a repair has cast, and the code that casts it by hand."""

from __future__ import annotations

import ast
from typing import Any, NamedTuple

from dtype_autofix.core.events import dtype_name

LONGEST_QUOTE = 70
_SHORT_CASTS = {"int64": ".long()", "bool": ".bool()"}


class Cast(NamedTuple):
    tensor: Any
    name: str
    code: str


def code_for(dtype: Any) -> str:
    return _SHORT_CASTS.get(dtype_name(dtype), f".to({dtype})")


def quoted(node: Any) -> str:
    """The user's words, ready to have a method called on them. Empty if they are too long to repeat."""
    text = ast.unparse(ast.Attribute(node, "")).removesuffix(".")
    return text if len(text) <= LONGEST_QUOTE and not isinstance(node, ast.Starred) else ""
