"""Declines to hand out a float32 copy in place of a view, where the program would notice the difference.

`.numpy()` and `view_as_complex` share their tensor's memory. A copy has other bytes, takes no write back to the tensor,
and does not follow it. This is read from the source of the caller, and of the functions that it returns the result to.
"""

from __future__ import annotations

import ast
import dis
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from dtype_autofix.core.tensors import is_layer
from dtype_autofix.intercept.calls import Decline
from dtype_autofix.numerics import casting
from dtype_autofix.numerics.holders import storage_of
from dtype_autofix.source import expressions, lookups, result_uses, stack, statements
from dtype_autofix.source.result_uses import Result
from dtype_autofix.source.statements import Statement

_AS_BYTES = (
    "the array is taken as bytes, and those of a float32 copy are not the tensor's.",
    "write .view(torch.int16).numpy() for the tensor's own bytes, or .float().numpy() if the reader expects float32.",
)
_WRITTEN = (
    "the result is written to, and a write to a float32 copy would never reach the tensor.",
    "keep the tensor in float32, or work on x.float() and copy the result back with x.copy_().",
)
_STALE = (
    "the tensor is changed while the result is still in use, and a float32 copy would keep the old values.",
    "keep the tensor in float32, or convert x.float() again after each change.",
)
_UNREAD = (
    "this code has no source to show that a float32 copy would do, and it changes tensors in place or takes bytes.",
    "convert x.float() if a copy is what you want.",
)


def require_unnoticed(tensor: Tensor, is_an_array: bool) -> None:
    for uses, frame in _uses_of_the_result(is_an_array):
        if uses:
            _require_harmless(uses, tensor, frame)
        else:
            _require_harmless_bytecode(frame, is_an_array)


def is_the_array_written_to() -> bool:
    """The repair's array is read-only, so such a write raises. After a cast in the source it would be lost."""
    return any(uses and uses.writes_to_an_array for uses, _ in _uses_of_the_result(is_an_array=True))


def _uses_of_the_result(is_an_array: bool) -> Iterator[tuple[result_uses.Uses | None, Any]]:
    """Yield them for each frame that gets the running call's result. None is for a caller that has no source."""
    frames = itertools.dropwhile(statements.only_hands_on, statements.running())
    result: Result | None = Result(is_an_array)
    for number, frame in enumerate(frames):
        if number and not stack.is_users(frame):
            return
        call = expressions.node_in(Statement.of(frame))
        if not isinstance(call, ast.Call):
            if not number:
                yield None, frame
            return
        if result and not number and is_an_array and expressions.last_name(call.func) != "numpy":
            # A library that converts whatever it is given goes by the array's dtype.
            result = result_uses.converted(call, result) if stack.is_users(frame) else None
        if result is None:
            return
        uses = result_uses.of(call, result)
        yield uses, frame
        if (result := uses.returned) is None:
            return


def _require_harmless(uses: result_uses.Uses, tensor: Tensor, frame: Any) -> None:
    if uses.takes_the_bytes:
        raise Decline(*_AS_BYTES)
    if uses.writes_to_it:
        raise Decline(*_WRITTEN)
    if uses.written_before_a_use and casting.is_plain(tensor) and (memory := storage_of(tensor)):
        variables = statements.variables_of(frame)
        changed = (_tensors_of(lookups.value_of(each, variables)) for each in set(uses.written_before_a_use))
        if any(storage_of(each) == memory for tensors in changed for each in tensors):
            raise Decline(*_STALE)


def _tensors_of(value: Any) -> list[Tensor]:
    """Those that change when this is written to, loaded or stepped."""
    if isinstance(value, torch.optim.Optimizer):
        return [weight for group in value.param_groups for weight in group["params"]]
    if is_layer(value):
        return [*value.parameters(), *value.buffers()]
    return [value] if casting.is_plain(value) else []


def _require_harmless_bytecode(frame: Any, is_an_array: bool) -> None:
    """Under `python -c` or at the prompt, only the names in the code are known."""
    if expressions.tree_of(Statement.of(frame)) is not None:
        return
    names = frame.f_code.co_names
    takes_bytes = is_an_array and not (result_uses.ATTRIBUTES_FOR_BYTES | result_uses.FUNCTIONS_FOR_BYTES).isdisjoint(
        names
    )
    later = [step for step in dis.get_instructions(frame.f_code) if step.offset > frame.f_lasti]
    if takes_bytes or any(step.opname == "STORE_SUBSCR" or _is_in_place(step.argval) for step in later):
        raise Decline(*_UNREAD)


def _is_in_place(name: object) -> bool:
    return isinstance(name, str) and name.endswith("_") and not name.startswith("_")
