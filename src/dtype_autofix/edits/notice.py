"""Works out, once for each notice, which layer had a fault and which code would fix it."""

from __future__ import annotations

import ast
from types import FrameType
from typing import Any

from dtype_autofix.core.events import Fault, Repair
from dtype_autofix.core.tensors import is_tensor
from dtype_autofix.edits import casts, odd_arguments, quoting, refused_call
from dtype_autofix.edits.casts import Cast
from dtype_autofix.edits.edit import Point
from dtype_autofix.source import expressions, layers, stack
from dtype_autofix.source.statements import Statement

_TWO_DTYPES = " This line meets two dtypes, so that takes the place of its earlier fix."
_advised_dtypes: dict[tuple[str, Point, Point, str], Any] = {}
"""The dtype that each expression was advised to take by its first notice."""


def with_layer_and_edit(fault: Fault, changed: list[Cast]) -> Fault:
    """Fill in a fault's layer, and its fix as an edit or in words."""
    calls, model = layers.calls(), layers.outermost_model()
    layer = layers.layer_of(calls[0]) if calls else model
    path = "" if layer is None else layers.paths_in(model).get(id(layer), type(layer).__name__)
    if layer is model and calls:
        path = _name_at_the_call(calls[0]) or path
    fault = fault._replace(layer=path)
    if not changed or not can_be_written(changed[0].repair):
        return fault
    if correction := refused_call.find(changed):
        edit, dtype = correction.edits[0], changed[0].dtype
        name = correction.odd_arguments[0].name if correction.odd_arguments else ""
        is_second = _advised_dtypes.setdefault((edit.file, edit.start, edit.end, name), dtype) is not dtype
        if is_second and (relative := refused_call.find(changed, always_relative=True)):
            return fault._replace(
                fix=quoting.instructions_for(relative, fault.site) + _TWO_DTYPES, edits=relative.edits
            )
        return fault._replace(fix=quoting.instructions_for(correction, fault.site), edits=correction.edits)
    has_words = fault.event.by_hand or not changed[0].repair.is_a_mismatch or not is_tensor(changed[0].old)
    return fault if has_words else fault._replace(fix=_in_words(calls, model, layer, path, changed[0]))


def can_be_written(repair: Repair) -> bool:
    """Whether an edit can do a repair. One with its own `by_hand` or `then` needs a template for that too."""
    return bool((repair.cast or not repair.by_hand) and (repair.result_cast or not repair.then))


def _name_at_the_call(call: FrameType) -> str:
    """The variable through which the user has called a model, such as `head`."""
    caller = layers.caller_of(call)
    node = expressions.running_in(Statement.of(caller)) if stack.is_users(caller) else None
    return node.func.id if isinstance(node, ast.Call) and isinstance(node.func, ast.Name) else ""


def _in_words(calls: list[FrameType], model: Any, layer: Any, path: str, cast: Cast) -> str:
    """Describe a cast that has no place in the user's source."""
    if not (template := cast.template()) or not cast.is_done_by_its_template():
        return ""
    tensors = {**layer._parameters, **layer._buffers} if layer is not None else {}
    own = next((name for name, tensor in tensors.items() if tensor is cast.old), None)
    if own and type(layer).__name__.endswith("Loss"):
        return f"pass {own}={casts.filled_in(template, own, cast.dtype)} to {type(layer).__name__}."
    is_the_only_argument = bool(calls) and list(map(id, stack.variables_of(calls[0])["args"])) == [id(cast.old)]
    parent = layers.layer_of(calls[1]) if calls[1:] else None
    follows_a_layer = type(parent).__name__ == "Sequential" and parent[0] is not layer  # type: ignore[index]
    is_between_layers = follows_a_layer or (layer is not model and odd_arguments.has_weights_in(model, cast.old.dtype))
    if is_the_only_argument and is_between_layers:
        path, code = path.removeprefix(f"{type(model).__name__}."), casts.filled_in(template, "args[0]", cast.dtype)
        return f"model.get_submodule({path!r}).register_forward_pre_hook(lambda _, args: {code})."
    code = casts.filled_in(template, own or cast.name, cast.dtype)
    return f"write {code} where that tensor enters this call. `dtype-autofix diagnose` finds the line that made it."
