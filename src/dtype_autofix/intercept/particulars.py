"""Works out, once for each notice, which layer met a fault and which code would fix it."""

from __future__ import annotations

import ast
import inspect
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dtype_autofix.core import callsites, source
from dtype_autofix.core.events import Fault
from dtype_autofix.intercept import modules
from dtype_autofix.intercept.calls import Call, tensors_in

_LONGEST_QUOTE = 70
_SHORT_CASTS = {torch.int64: ".long()", torch.bool: ".bool()"}
_NOT_ACTIVATIONS = ("mask", "label", "target", "weight")


class Cast(NamedTuple):
    """One operand that a repair has cast."""

    tensor: Tensor
    name: str
    code: str


def casts_between(call: Call, mended: Call | None, how: str) -> list[Cast]:
    if mended is None or mended.function is not call.function or any(map(_is_a_module, call.args[:1])):
        return []
    places: list[Any] = [*range(min(len(call.args), len(mended.args))), *call.kwargs]
    names = dict(enumerate(call.names))
    return [
        Cast(old, place if isinstance(place, str) else names.get(place, "operand"), how or _code_for(new.dtype))
        for place in places
        for old, new in zip(tensors_in(call.get(place)), tensors_in(mended.get(place)))
        if old.dtype is not new.dtype
    ]


def _is_a_module(value: Any) -> bool:
    return isinstance(value, torch.nn.Module)


def _code_for(dtype: torch.dtype) -> str:
    return _SHORT_CASTS.get(dtype, f".to({dtype})")


def added_to(fault: Fault, casts: list[Cast]) -> Fault:
    frame = sys._getframe()
    calls, model = modules.calls(frame), modules.outermost(frame)
    layer = modules.module_of(calls[0]) if calls else model
    path = "" if layer is None else modules.paths_in(model).get(id(layer), type(layer).__name__)
    if layer is model and calls and isinstance(callee := getattr(_call_of(calls[0]), "func", None), ast.Name):
        path = callee.id
    fault = fault._replace(layer=path)
    if not casts or fault.what.by_hand:
        return fault
    fixes = (
        *(_fix_of_an_argument(each, casts, fault.site, each is calls[0]) for each in reversed(calls)),
        _fix_of_the_statement(frame, casts),
        "" if layer is None else _fix_inside_a_library(calls, model, layer, path, casts),
    )
    return fault._replace(fix=next(filter(None, fixes), ""))


def _caller_of(call: FrameType) -> FrameType:
    caller = call.f_back or call
    return caller.f_back if caller.f_code.co_name == "_wrapped_call_impl" and caller.f_back else caller


def _call_of(call: FrameType) -> Any:
    """The expression that called a module, if it is the user's and there is no doubt which it is."""
    if not callsites.is_users(caller := _caller_of(call)):
        return None
    nodes = [node for node in _expressions_of(caller) if isinstance(node, ast.Call)]
    return nodes[0] if len(nodes) == 1 else None


def _expressions_of(frame: FrameType) -> list[Any]:
    return source.running_expressions(frame, frame.f_lasti, frame.f_lineno)


def _fix_of_an_argument(call: FrameType, casts: list[Cast], site: callsites.CallSite, is_the_layer: bool) -> str:
    """For a dtype that came in through the call of a model or a layer."""
    if not callsites.is_users(_caller_of(call)) and modules.calls(call.f_back):
        return ""
    module, node, fixes = modules.module_of(call), _call_of(call), []
    for name, value, text, is_keyword in _arguments(call, node):
        cast = next((each for each in casts if _came_in_as(each, name, value, module, is_the_layer)), None)
        if cast and not isinstance(value, Tensor):
            fixes.append(f"each tensor of {name} cast with {cast.code}")
        elif cast and is_keyword:
            fixes.append(f"{name}={text}{cast.code}" if text else f"{name}{cast.code}")
        elif cast:
            fixes.append(f"{text}{cast.code} as {name}" if text and text != name else f"{name}{cast.code}")
    where = callsites.innermost(call)
    return f"pass {' and '.join(fixes)}{'' if where == site else f' at {where}'}." if fixes else ""


def _arguments(call: FrameType, node: Any) -> Iterator[tuple[str, Any, str, bool]]:
    """Each one's name, its value, the user's words for it, and whether it was given by keyword."""
    parameters = inspect.signature(modules.module_of(call).forward).parameters.values()
    names = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
    args, kwargs = call.f_locals["args"], call.f_locals["kwargs"]
    written = node.args if node and len(node.args) == len(args) else []
    for index, value in enumerate(args):
        name = names[index] if index < len(names) else f"args[{index}]"
        yield name, value, _quoted(written[index]) if written else "", False
    keywords = {keyword.arg: keyword.value for keyword in node.keywords} if node else {}
    for name, value in kwargs.items():
        yield name, value, _quoted(keywords[name]) if name in keywords else "", True


def _came_in_as(cast: Cast, name: str, value: Any, module: Any, is_the_layer: bool) -> bool:
    tensors = [each for each in tensors_in(value) if each.dtype is cast.tensor.dtype]
    is_the_operand = any(_base_of(each) is _base_of(cast.tensor) for each in tensors)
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
    return (is_the_operand or is_an_activation) and not _has_weights_in(module, cast.tensor.dtype)


def _base_of(tensor: Tensor) -> Tensor:
    return tensor if tensor._base is None else tensor._base


def _has_weights_in(module: Any, dtype: torch.dtype) -> bool:
    return any(weight.dtype is dtype and weight.dim() > 1 for weight in module.parameters())


def _fix_of_the_statement(frame: FrameType, casts: list[Cast]) -> str:
    """For an operator or a function that the user's own statement called."""
    user = callsites.users_frame(frame)
    while frame.f_back is not user and frame.f_back is not None:
        frame = frame.f_back
    matches = [(node, pairs) for node in _expressions_of(user) if (pairs := list(_operands(node, frame)))]
    if len(matches) != 1:
        return ""
    ((node, pairs),) = matches
    codes = {id(cast.tensor): cast.code for cast in casts}
    odd = {written: codes[id(value)] for written, value in pairs if id(value) in codes}
    if not odd or len(codes) > len({id(value) for written, value in pairs if written in odd}):
        return ""
    keywords = {keyword.value: keyword.arg for keyword in getattr(node, "keywords", ())}
    if all(written in keywords and _quoted(written) for written in odd):
        return f"pass {' and '.join(f'{keywords[each]}={_quoted(each)}{code}' for each, code in odd.items())}."
    short = [f"{_quoted(each)}{code} in place of {_quoted(each)}" for each, code in odd.items() if _quoted(each)]
    whole = ast.unparse(_WithCasts(odd).visit(node))
    if len(whole) <= _LONGEST_QUOTE + sum(map(len, odd.values())):
        return f"write {whole}."
    return f"write {', and '.join(short)}." if len(short) == len(odd) else ""


def _operands(node: Any, callee: FrameType) -> Iterator[tuple[Any, Any]]:
    """Pairs the parts of an expression with their values, if it is the expression that called `callee`."""
    name, values = callee.f_code.co_name.rpartition(".")[2], callee.f_locals
    names = callee.f_code.co_varnames[: callee.f_code.co_argcount]
    args = values.get("args", ()) if not names else [values.get(each) for each in names]
    kwargs = values.get("kwargs", {}) if not names else values
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.MatMult) and "matmul" in name:
        yield from zip((node.left, node.right), args)
    elif isinstance(node, ast.Assign) and name == "__setitem__":
        yield node.value, args[2]
    elif isinstance(node, ast.Call) and not any(isinstance(each, ast.Starred) for each in node.args):
        written = getattr(node.func, "attr", None) or getattr(node.func, "id", "?")
        if name.rpartition("linalg_")[2].rpartition("fft_")[2].rpartition("special_")[2] == written:
            is_a_method = names[:1] == ("self",) or callee.f_code.co_name.startswith("Tensor.")
            has_a_receiver = is_a_method and isinstance(node.func, ast.Attribute) and len(node.args) < len(args)
            yield from zip([node.func.value, *node.args] if has_a_receiver else node.args, args)  # type: ignore[attr-defined]
            yield from ((keyword.value, kwargs.get(keyword.arg or "")) for keyword in node.keywords)


class _WithCasts(ast.NodeTransformer):
    def __init__(self, codes: dict[Any, str]) -> None:
        self._codes = codes

    def visit(self, node: Any) -> Any:
        if node not in self._codes:
            return self.generic_visit(node)
        return ast.parse(f"({ast.unparse(node)}){self._codes[node]}", mode="eval").body


def _quoted(node: Any) -> str:
    """The user's words, ready to have a method called on them. Empty if they are too long to repeat."""
    text = ast.unparse(ast.Attribute(node, "")).removesuffix(".")
    return text if len(text) <= _LONGEST_QUOTE and not isinstance(node, ast.Starred) else ""


def _fix_inside_a_library(calls: list[FrameType], model: Any, layer: Any, path: str, casts: list[Cast]) -> str:
    own: dict[int, str] = {id(value): name for name, value in (*layer._parameters.items(), *layer._buffers.items())}
    for cast in casts:
        if (name := own.get(id(cast.tensor))) and type(layer).__name__.endswith("Loss"):
            return f"pass {name}={name}{cast.code} to {type(layer).__name__}."
    tensor, name, code = casts[0]
    is_the_only_argument = bool(calls) and [id(each) for each in calls[0].f_locals["args"]] == [id(tensor)]
    if is_the_only_argument and layer is not model and _has_weights_in(model, tensor.dtype):
        path = path.removeprefix(f"{type(model).__name__}.")
        return f"model.get_submodule({path!r}).register_forward_pre_hook(lambda _, args: args[0]{code})."
    return (
        f"write {own.get(id(tensor), name)}{code} where that tensor is made. `dtype-autofix diagnose` finds the line."
    )
