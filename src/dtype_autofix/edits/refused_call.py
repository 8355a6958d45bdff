"""The edits at the refused call, or at the user's call into the library that made it."""

from __future__ import annotations

import ast
import itertools
from types import FrameType
from typing import Any, NamedTuple

from dtype_autofix.core.events import dtype_name
from dtype_autofix.core.tensors import is_layer
from dtype_autofix.edits import arguments, casts, odd_arguments, references
from dtype_autofix.edits.arguments import Argument
from dtype_autofix.edits.casts import Cast
from dtype_autofix.edits.edit import Edit
from dtype_autofix.edits.scope import Scope
from dtype_autofix.source import layers, stack, statements

_NO_ARGUMENT: list[Any] = [None]


class RefusedCall(NamedTuple):
    """The user's expression that has led to a refusal. It holds a frame's variables, so it must not be kept."""

    scope: Scope
    arguments: list[Argument]
    odd: list[tuple[Cast, Any]]
    """Each changed operand with its argument, or with None if it has none."""
    layer: Any
    """The one that the user called, if any."""
    is_direct: bool
    """Whether only torch's function or one of its layers stands between the expression and the operator."""


class Correction(NamedTuple):
    edits: tuple[Edit, ...]
    scope: Scope
    odd_arguments: list[Argument]
    layer: Any


def locate(changed: list[Cast]) -> RefusedCall | None:
    """Find where a repair's operands are written, in the user's nearest frame or its caller."""
    for index, frame in enumerate(itertools.islice(filter(stack.is_users, stack.frames()), 2)):
        scope, callee = Scope(frame), stack.callee_of(frame)
        if scope.node is None or callee is None:
            return None
        written, layer = arguments.of_the_callee(scope, callee), _layer_called_by(callee)
        is_direct = index == 0 and _reaches_the_operator(frame)
        choose = odd_arguments.at_the_operator if is_direct else odd_arguments.in_a_library
        if is_direct and _is_for_an_array(_frames_below(frame)):
            choose = odd_arguments.on_the_way_to_numpy
        pairs = [(cast, each) for cast in changed for each in choose(cast, written, layer) or _NO_ARGUMENT]
        if not any(argument and argument.node is None for _, argument in pairs):  # Otherwise, they are the caller's.
            return RefusedCall(scope, written, pairs, layer, is_direct)
    return None


def find(changed: list[Cast], always_relative: bool = False) -> Correction | None:
    """Find the short edits for a repair. None unless each operand has one."""
    if (call := locate(changed)) and (edits := short_edits(call, always_relative)):
        return Correction(edits, call.scope, [argument for _, argument in call.odd if argument], call.layer)
    return None


def _layer_called_by(callee: FrameType) -> Any:
    """The layer that is being called, or whose method is, such as `generate`."""
    first = next(iter(arguments.received_by(callee)[0]), None)
    return first if is_layer(first) else None


def _reaches_the_operator(user: FrameType) -> bool:
    """Whether only torch's function or one of its layers stands between, or code that wants an array anyway."""
    between = _frames_below(user)
    if _is_for_an_array(between):
        return not any(frame.f_code.co_name == layers.CALL for frame in between)
    is_torchs = all(statements.is_thin(each) or stack.module_name(each).startswith("torch.nn.") for each in between)
    return is_torchs and sum(frame.f_code.co_name == layers.CALL for frame in between) <= 1


def _frames_below(user: FrameType) -> list[FrameType]:
    return list(itertools.takewhile(lambda frame: frame is not user, stack.frames_outside()))


def _is_for_an_array(frames: list[FrameType]) -> bool:
    """Whether NumPy is converting the tensor."""
    return any(frame.f_code.co_name == "__array__" for frame in frames)


def short_edits(call: RefusedCall, always_relative: bool = False) -> tuple[Edit, ...]:
    """The edits that are right for this very call. Another caller of the same line may need it as it is."""
    scope, _, pairs, layer, is_direct = call
    edits = []
    for cast, argument in pairs:
        template = cast.template() if not is_direct or cast.is_done_by_its_template() else ""
        if always_relative and template == casts.plain(cast.dtype) and cast.dtype.is_floating_point:
            template = casts.RELATIVE
        if argument is None:
            edits.append(_cast_of_a_loss(scope, cast, layer) if is_direct else None)
        else:
            edits.append(of_an_argument(scope, argument, template, cast.dtype) if template else None)
    if (repair := pairs[0][0].repair).result_cast:
        is_an_expression = isinstance(scope.node, ast.expr)
        edits.append(_edit_of(scope, scope.node, repair.result_cast, repair.found) if is_an_expression else None)
    return () if None in edits else tuple(dict.fromkeys(filter(None, edits)))


def _cast_of_a_loss(scope: Scope, cast: Cast, layer: Any) -> Edit | None:
    """Cast the loss module itself, where the odd operand is its buffer of class weights."""
    is_its_own = type(layer).__name__.endswith("Loss") and any(each is cast.old for each in layer.buffers())
    is_a_float = is_its_own and cast.old.is_floating_point() and dtype_name(cast.dtype) in casts.METHODS
    return scope.edit(scope.node.func, casts.plain(cast.dtype)) if is_a_float else None


def of_an_argument(scope: Scope, argument: Argument, template: str, dtype: Any) -> Edit | None:
    return _edit_of(scope, argument.node, template, dtype, argument)


def _edit_of(scope: Scope, node: Any, template: str, dtype: Any, argument: Argument | None = None) -> Edit | None:
    """Put a template around a node, with `{dtype}` read from a tensor in reach where there is one."""
    running = layers.calls()
    layer = layers.layer_of(running[0]) if running else None
    reference = (
        references.code_for_dtype(scope, dtype, layer, template != casts.RELATIVE) if "{dtype}" in template else ""
    )
    if not reference and template == casts.RELATIVE:
        template = casts.HARD_CODED.get(dtype_name(dtype), template)
    if argument and argument.container_template:
        template = argument.container_template.replace("{cast}", template.replace("{}", argument.item))
    return scope.edit(node, template, reference or f"{{torch}}.{dtype_name(dtype)}")
