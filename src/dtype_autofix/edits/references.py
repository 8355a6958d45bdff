"""Finds code that reads a dtype from the program's own tensors, such as `self.proj.weight.dtype`."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from typing import Any

from dtype_autofix.core.tensors import is_layer, is_tensor
from dtype_autofix.edits.scope import Scope
from dtype_autofix.source import lookups

_LONGEST_PATH = 40


def code_for_dtype(scope: Scope, dtype: Any, layer: Any = None, prefers_short: bool = False) -> str:
    """Write code that gives `dtype`, or "" if nothing in reach has it. `layer` is the one that needs it."""
    parts = [(node, scope.value_of(node)) for node in _parts_of(scope.node)]
    operands = [(node, value) for node, value in parts if is_tensor(value) and value.dtype is dtype]
    # Under autocast an activation's dtype is not the weights', so a weight comes first.
    operands.sort(key=lambda pair: type(pair[1]).__name__ != "Parameter")
    of_layers = [dtype_of_model(text, model, dtype, layer) for text, model in _called_layer(scope)]
    of_operands = [f"{scope.text_of(node)}.dtype" for node, _ in operands]
    found = [
        *(scope.text_of(node) for node, value in parts if value is dtype),
        *(of_operands + of_layers if prefers_short else of_layers + of_operands),
        *(dtype_of_model(name, model, dtype, layer) for name, model in models_in_reach(scope)),
    ]
    return next(filter(None, found), "")


def _parts_of(node: Any) -> Iterator[Any]:
    """Yield a node and its descendants in the order of the text, without those that have a scope of their own."""
    if not isinstance(node, (ast.Lambda, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)):
        yield node
        for child in ast.iter_child_nodes(node):
            yield from _parts_of(child)


def _called_layer(scope: Scope) -> Iterator[tuple[str, Any]]:
    """Yield code for the called layer. A loop's variable may next have no weights, so its model comes first."""
    node = getattr(scope.node, "func", None)
    if isinstance(node, ast.Attribute) and not is_layer(scope.value_of(node)):  # As in `model.generate`.
        node = node.value
    if is_layer(layer := scope.value_of(node)):
        if _varies_in_a_loop(node):
            yield from (pair for pair in models_in_reach(scope) if pair[1] is not layer and layer in pair[1].modules())
        yield scope.text_of(node), layer


def _varies_in_a_loop(node: Any) -> bool:
    names = {each.id for each in ast.walk(node) if isinstance(each, ast.Name)}
    while node := getattr(node, "parent", None):
        if isinstance(node, ast.For) and any(getattr(each, "id", None) in names for each in ast.walk(node.target)):
            return True
    return False


def models_in_reach(scope: Scope) -> list[tuple[str, Any]]:
    """The layers among the local variables, `self` first."""
    models = [(name, value) for name, value in scope.locals.items() if is_layer(value) and name.isidentifier()]
    return sorted(models, key=lambda pair: pair[0] != "self")


def dtype_of_model(text: str, model: Any, dtype: Any, layer: Any = None) -> str:
    """Write code that reads `dtype` from the model that `text` names, or "" if none of its weights has it."""
    weights = [(path, weight) for path, weight in model.named_parameters() if weight.dtype is dtype]
    if not weights:
        return ""
    is_first = weights[0][1] is next(model.parameters())
    if is_first and isinstance(getattr(type(model), "dtype", None), property):  # As in transformers and diffusers.
        return f"{text}.dtype"
    own = [id(weight) for weight in layer.parameters()] if layer is not None else []
    path, _ = next((pair for pair in weights if id(pair[1]) in own), weights[0])
    code = _attribute_path(model, path)
    if code and (len(code) <= _LONGEST_PATH or not is_first):
        return f"{text}{code}.dtype"
    return f"next({text}.parameters()).dtype" if is_first else ""


def _attribute_path(model: Any, path: str) -> str:
    code = ""
    for name in path.split("."):
        is_listed = isinstance(lookups.items_of(model), list) or type(model).__name__ == "ParameterList"
        if name.isidentifier():
            code += f".{name}"
        elif name.isdecimal() and is_listed:
            code += f"[{name}]"
        else:
            return ""
        model = model._modules.get(name)
    return code
