"""The fix for a dtype that came in as an argument of a model or a layer."""

from __future__ import annotations

import ast
import inspect
from collections.abc import Iterator
from types import FrameType
from typing import Any

from dtype_autofix.core.callsites import CallSite
from dtype_autofix.core.tensors import base_of, is_tensor, tensors_in
from dtype_autofix.edits.casts import Cast, quoted
from dtype_autofix.source import expressions, layers, stack
from dtype_autofix.source.statements import Statement

_NOT_ACTIVATIONS = ("mask", "label", "target", "weight")


def call_of(call: FrameType) -> Any:
    """The expression that called a layer, if it is the user's."""
    caller = layers.caller_of(call)
    node = expressions.running_in(Statement.of(caller)) if stack.is_users(caller) else None
    return node if isinstance(node, ast.Call) else None


def fix_at(call: FrameType, casts: list[Cast], site: CallSite, is_the_layer: bool) -> str:
    """Empty if no argument of this call is to blame."""
    if not stack.is_users(caller := layers.caller_of(call)) and layers.calls(caller):
        return ""
    layer, fixes = layers.layer_of(call), []
    for name, value, text, is_keyword in _arguments(call, call_of(call)):
        cast = next((each for each in casts if _came_in_as(each, name, value, layer, is_the_layer)), None)
        if cast and not is_tensor(value):
            fixes.append(f"each tensor of {name} cast with {cast.code}")
        elif cast and is_keyword:
            fixes.append(f"{name}={text}{cast.code}" if text else f"{name}{cast.code}")
        elif cast:
            fixes.append(f"{text}{cast.code} as {name}" if text and text != name else f"{name}{cast.code}")
    where = stack.users_site(call)
    return f"pass {' and '.join(fixes)}{'' if where == site else f' at {where}'}." if fixes else ""


def _arguments(call: FrameType, node: Any) -> Iterator[tuple[str, Any, str, bool]]:
    """Each one's name, its value, the user's words for it, and whether it was given by keyword."""
    variables = stack.variables_of(call)
    parameters = inspect.signature(variables["self"].forward).parameters.values()
    names = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
    written = node.args if node and len(node.args) == len(variables["args"]) else []
    for index, value in enumerate(variables["args"]):
        name = names[index] if index < len(names) else f"args[{index}]"
        yield name, value, quoted(written[index]) if written else "", False
    keywords = {keyword.arg: keyword.value for keyword in node.keywords} if node else {}
    for name, value in variables["kwargs"].items():
        yield name, value, quoted(keywords[name]) if name in keywords else "", True


def _came_in_as(cast: Cast, name: str, value: Any, layer: Any, is_the_layer: bool) -> bool:
    tensors = [each for each in tensors_in(value) if each.dtype is cast.tensor.dtype]
    is_the_operand = any(base_of(each) is base_of(cast.tensor) for each in tensors)
    if not tensors or (is_the_operand and is_the_layer):
        return bool(tensors)
    # An argument of another size, such as a timestep, has been through code that may have made the dtype anew.
    is_of_its_size = any(each.numel() == cast.tensor.numel() for each in tensors)
    is_an_activation = is_of_its_size and not any(word in name for word in _NOT_ACTIVATIONS)
    if cast.name == "target" or "mask" in cast.name:  # Models shift their labels and reshape their masks.
        return is_the_operand or ("label" in name if cast.name == "target" else "mask" in name)
    if not cast.tensor.is_floating_point():
        return is_the_operand
    # If the model has weights of this dtype, its other layers need the argument as it is.
    return (is_the_operand or is_an_activation) and not has_weights_in(layer, cast.tensor.dtype)


def has_weights_in(layer: Any, dtype: Any) -> bool:
    return any(weight.dtype is dtype and weight.dim() > 1 for weight in layer.parameters())
