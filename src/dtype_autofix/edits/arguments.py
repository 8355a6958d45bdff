"""Pairs the arguments of the user's running expression, as they are written, with their values."""

from __future__ import annotations

import ast
import inspect
from collections.abc import Iterator, Mapping, Sequence
from types import FrameType
from typing import Any, NamedTuple

from dtype_autofix.core.tensors import is_layer, is_tensor
from dtype_autofix.edits.scope import Scope
from dtype_autofix.source import lookups, stack

_CALLS = ("_call_impl", "__call__")


class Argument(NamedTuple):
    node: Any
    """None for one that came through `*args`, and so is not written here."""
    value: Any
    name: str = ""
    container_template: str = ""
    """Where the node holds the value: a template for the node, in which `{cast}` is the cast of `item`."""
    item: str = ""


def received_by(callee: FrameType) -> tuple[list[Any], dict[str, Any], list[str]]:
    """Read a frame's positional arguments, all that can have come by keyword, and the positional names."""
    variables, own = stack.variables_of(callee), inspect.getargs(callee.f_code)
    names = own.args[: callee.f_code.co_argcount]
    more, keywords = variables.get(own.varargs or ""), variables.get(own.varkw or "")
    args = [*map(variables.get, names), *(more if isinstance(more, (list, tuple)) else ())]
    return args, {**{name: variables.get(name) for name in own.args}, **(lookups.items_of(keywords) or {})}, names


def of_the_callee(scope: Scope, callee: FrameType) -> list[Argument]:
    """List the arguments with which the user's expression has started the frame `callee`."""
    return of_a_call(scope, callee.f_code.co_name, *received_by(callee))


def of_a_call(
    scope: Scope, function: str, args: Sequence[Any], kwargs: Mapping[str, Any], names: Sequence[str] = ()
) -> list[Argument]:
    """Pair the running expression's arguments with the values that `function` has been given."""
    node, name = scope.node, function.rpartition(".")[2]
    if isinstance(node, ast.BinOp) and ("matmul" in name or name == "__rsub__"):
        return list(map(Argument, (node.right, node.left) if name.startswith("__r") else (node.left, node.right), args))
    if isinstance(node, ast.AugAssign) and "matmul" in name:  # Its left side is no expression.
        return [Argument(node.value, args[1])]
    if isinstance(node, ast.Assign):
        return [Argument(node.value, args[2])] if name == "__setitem__" and len(node.targets) == 1 else []
    if not isinstance(node, ast.Call):
        return []
    found = (
        _paired_by_position(scope, function, args, kwargs, names)
        if is_a_call_of(scope, name, args)
        else _paired_by_lookup(scope, args)
    )
    return [part for argument in found for part in _unpacked(argument)]


def is_a_call_of(scope: Scope, name: str, args: Sequence[Any]) -> bool:
    """Whether the expression calls this function directly. `np.asarray` or `partial` may pass other arguments on."""
    if not isinstance(scope.node, ast.Call):
        return False
    function = scope.value_of(scope.node.func)
    if name.endswith(_CALLS):
        is_built_in = isinstance(scope.node.func, ast.Name) and scope.node.func.id not in scope.variables  # `list`
        return bool(args) and (function is args[0] or (function is lookups.UNKNOWN and not is_built_in))
    written = getattr(scope.node.func, "attr", None) or getattr(scope.node.func, "id", "?")
    if inspect.isfunction(function):
        written = function.__code__.co_name.rpartition(".")[2]
    return name == written or name.endswith(f"_{written}")


def _paired_by_position(
    scope: Scope, function: str, args: Sequence[Any], kwargs: Mapping[str, Any], names: Sequence[str]
) -> Iterator[Argument]:
    call = scope.node
    is_a_method = function.startswith("Tensor.") or list(names[:1]) in (["self"], ["cls"])
    if is_a_method and is_tensor(args[0]) and isinstance(call.func, ast.Attribute):
        if not inspect.isclass(scope.value_of(call.func.value)):
            yield Argument(call.func.value, args[0])
            args, names = args[1:], names[1:]
    elif function.endswith(_CALLS) and is_layer(args[0]):
        args, names = args[1:], _parameters_of(args[0])
    elif is_a_method or (
        not names and _has_an_unwritten_self(call, args)
    ):  # A decorator's `*args` may begin with `self`.
        args, names = args[1:], names[1:]
    is_written = True
    for index, value in enumerate(args):
        node = call.args[index] if index < len(call.args) else None
        is_written = is_written and not isinstance(node, ast.Starred)
        name = names[index] if index < len(names) else ""
        if not is_written:
            yield Argument(None, value, name)
        elif node:
            yield Argument(node, _as_given(scope, node, value), name)
    for keyword in call.keywords:
        if keyword.arg:
            yield Argument(keyword.value, _as_given(scope, keyword.value, kwargs.get(keyword.arg)), keyword.arg)
        elif isinstance(items := lookups.items_of(scope.value_of(keyword.value)), dict):
            for key, value in items.items():
                item = f'{scope.text_of(keyword.value)}["{key}"]'
                yield Argument(keyword.value, value, key, f"dict({{}}, {key}={{cast}})", item)
        else:
            written = [each.arg for each in call.keywords]
            yield from (Argument(None, value, key) for key, value in kwargs.items() if key not in (*written, *names))


def _has_an_unwritten_self(call: Any, args: Sequence[Any]) -> bool:
    if any(isinstance(each, ast.Starred) for each in call.args):
        return bool(args) and is_layer(args[0])
    return len(args) == len(call.args) + 1


def _as_given(scope: Scope, node: Any, value: Any) -> Any:
    """Prefer the caller's tensor, since the callee may have rebound its parameter."""
    return looked_up if is_tensor(looked_up := scope.value_of(node)) else value


def _parameters_of(layer: Any) -> list[str]:
    if not inspect.ismethod(layer.forward):  # TorchScript's has no signature.
        return []
    parameters = inspect.signature(layer.forward).parameters.values()
    return [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]


def _paired_by_lookup(scope: Scope, args: Sequence[Any]) -> list[Argument]:
    call = scope.node
    written = [*((node, "") for node in call.args), *((each.value, each.arg) for each in call.keywords if each.arg)]
    if len(written) == len(args[:1]) == 1 and _is_a_method_of_tensors(written[0][0]):  # np.array(x.detach())
        return [Argument(written[0][0], args[0])]
    return [Argument(node, scope.value_of(node), name) for node, name in written]


def _is_a_method_of_tensors(node: Any) -> bool:
    name = getattr(getattr(node, "func", None), "attr", "")
    return name in ("cpu", "detach", "flatten", "squeeze", "clone")


def _unpacked(argument: Argument) -> Iterator[Argument]:
    """Split a list of tensors into its items."""
    node, value = argument.node, argument.value
    if type(value) not in (list, tuple) or argument.container_template or not any(map(is_tensor, value)):
        yield argument
    elif isinstance(node, (ast.List, ast.Tuple)) and not any(isinstance(each, ast.Starred) for each in node.elts):
        yield from (Argument(part, item, argument.name) for part, item in zip(node.elts, value))
    elif all(map(is_tensor, value)):
        container_template = "[{cast} for each in {}]" if type(value) is list else "tuple({cast} for each in {})"
        yield from (Argument(node, item, argument.name, container_template, "each") for item in value)
