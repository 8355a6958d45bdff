"""Works out, once for each notice, which layer had a fault and which code would fix it."""

from __future__ import annotations

import ast
from types import FrameType
from typing import Any

from dtype_autofix.core.events import Fault
from dtype_autofix.edits import arguments, operands
from dtype_autofix.edits.casts import Cast
from dtype_autofix.source import layers, stack


def with_layer_and_edit(fault: Fault, casts: list[Cast]) -> Fault:
    calls, model = layers.calls(), layers.outermost_model()
    layer = layers.layer_of(calls[0]) if calls else model
    path = "" if layer is None else layers.paths_in(model).get(id(layer), type(layer).__name__)
    if layer is model and calls and isinstance(callee := getattr(arguments.call_of(calls[0]), "func", None), ast.Name):
        path = callee.id
    fault = fault._replace(layer=path)
    if not casts or fault.what.by_hand:
        return fault
    fixes = (
        *(arguments.fix_at(each, casts, fault.site, each is calls[0]) for each in reversed(calls)),
        operands.fix_of_the_statement(casts),
        "" if layer is None else _fix_inside_a_library(calls, model, layer, path, casts),
    )
    return fault._replace(fix=next(filter(None, fixes), ""))


def _fix_inside_a_library(calls: list[FrameType], model: Any, layer: Any, path: str, casts: list[Cast]) -> str:
    own: dict[int, str] = {id(value): name for name, value in (*layer._parameters.items(), *layer._buffers.items())}
    for cast in casts:
        if (name := own.get(id(cast.tensor))) and type(layer).__name__.endswith("Loss"):
            return f"pass {name}={name}{cast.code} to {type(layer).__name__}."
    tensor, name, code = casts[0]
    is_the_only_argument = bool(calls) and list(map(id, stack.variables_of(calls[0])["args"])) == [id(tensor)]
    if is_the_only_argument and layer is not model and arguments.has_weights_in(model, tensor.dtype):
        path = path.removeprefix(f"{type(model).__name__}.")
        return f"model.get_submodule({path!r}).register_forward_pre_hook(lambda _, args: args[0]{code})."
    return (
        f"write {own.get(id(tensor), name)}{code} where that tensor is made. `dtype-autofix diagnose` finds the line."
    )
