"""Finds the signs in a project's source that a flag may give the model another dtype."""

from __future__ import annotations

import ast
import re
from typing import Any

from dtype_autofix.fix.project import names
from dtype_autofix.fix.project.code import ProjectCode
from dtype_autofix.source import flow_order
from dtype_autofix.source.expressions import last_name

FLOATS = ("float16", "bfloat16", "float32", "float64")
_DTYPES_BY_WORD = {**dict(zip(FLOATS, FLOATS)), "half": "float16", "float": "float32", "double": "float64"}
_DTYPES_BY_WORD.update(HalfTensor="float16", BFloat16Tensor="bfloat16", DoubleTensor="float64")
_FLOAT64_AS_AN_OPTION = re.compile(r"-*(double|float64|fp64)")
_SETTINGS = frozenset(["args", "argv", "environ", "cfg", "config", "opt", "opts", "options"])


def optional_dtypes(code: ProjectCode, optional: set[Any]) -> set[str]:
    """The float dtypes that another path may bring in. `optional` has the nodes that are not on every path."""
    found = {_DTYPES_BY_WORD.get(word) for word in code.other_words}
    for node in code.nodes():
        if (
            isinstance(node, ast.Attribute)
            and node.attr in _DTYPES_BY_WORD
            and names.root_of(node) not in ("np", "numpy")
        ):
            if node.attr.endswith("Tensor") and getattr(node.parent, "func", None) is node:  # type: ignore[attr-defined]
                continue  # It makes data, and no model.
            is_optional = not optional.isdisjoint([node, *flow_order.ancestors(node)])
            if is_optional or _is_one_of_several(node) or _makes_a_model_float64(node):
                found.add(_DTYPES_BY_WORD[node.attr])
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            found.add(_dtype_of_an_option(node))
        elif _reads_a_dtype_from_the_settings(node):
            found.add("float16")
    return set(filter(None, found))


def _is_one_of_several(node: Any) -> bool:
    is_compared = isinstance(getattr(node.parent, "parent", None), ast.Compare)
    return (
        isinstance(node.parent, (ast.List, ast.Tuple, ast.Set, ast.Dict, ast.IfExp, ast.arguments)) and not is_compared
    )


def _makes_a_model_float64(node: Any) -> bool:
    """As `model.double()`, `Net().to(torch.float64)` and `set_default_dtype` do."""
    call = next((each for each in flow_order.ancestors(node) if isinstance(each, ast.Call)), None)
    if call is None or _DTYPES_BY_WORD[node.attr] != "float64":
        return False
    receiver = getattr(call.func, "value", None)
    is_of_a_new_object = last_name(getattr(receiver, "func", None))[:1].isupper()
    return is_of_a_new_object or isinstance(call.parent, ast.Expr) or last_name(receiver) in ("model", "net")  # type: ignore[attr-defined]


def is_a_lookup(call: ast.Call) -> bool:
    """As of a class by its name, or of a file that the command line names."""
    is_given_a_setting = any(last_name(each) in _SETTINGS for argument in call.args for each in ast.walk(argument))
    return last_name(call.func) == "getattr" or (
        last_name(call.func) in ("load", "from_pretrained") and is_given_a_setting
    )


def _dtype_of_an_option(text: Any) -> str | None:
    """The widest dtype that a string may stand for. float16 stands for any but float64."""
    if re.fullmatch(r"--[\w-]*(dtype|precision)", text.value):
        has_choices = any(each.arg == "choices" for each in getattr(text.parent, "keywords", ()))
        return "float16" if has_choices else "float64"
    is_an_option = text.value.startswith("--") or _is_one_of_several(text)
    is_float64 = text.value.endswith("DoubleTensor") or (is_an_option and _FLOAT64_AS_AN_OPTION.fullmatch(text.value))
    return "float64" if is_float64 else None


def _reads_a_dtype_from_the_settings(node: Any) -> bool:
    if isinstance(node, ast.Call):
        return last_name(node.func) in ("getattr", "vars") and list(map(last_name, node.args[:1])) == ["torch"]
    if isinstance(node, ast.keyword):
        return "dtype" in (node.arg or "") and not isinstance(node.value, (ast.Attribute, ast.Constant))
    return isinstance(node, ast.Attribute) and names.root_of(node) in _SETTINGS and "dtype" in node.attr
