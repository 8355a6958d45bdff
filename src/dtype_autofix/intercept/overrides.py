"""Hands a call to the modes and subclasses that torch would hand it to, under the name of its wrapper.

A function of `torch` or `_VF` would name its own old self, so `func is torch.matmul` would be false in an override.
"""

from __future__ import annotations

import inspect
from typing import Any, NamedTuple

from torch.overrides import TorchFunctionMode, handle_torch_function, has_torch_function

from dtype_autofix.intercept.calls import Function
from dtype_autofix.intercept.dispatch import UNTOUCHED

_SEQUENCES = frozenset([list, tuple])


def operands_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """Never empty, since `has_torch_function` finds no mode for an empty list."""
    values: list[Any] = [None]
    for value in (*args, *kwargs.values()) if kwargs else args:
        if type(value) in _SEQUENCES:
            values += value
        else:
            values.append(value)
    return values


class _Parsed(NamedTuple):
    overriding_types: tuple[type, ...]


class _ParseOnly(TorchFunctionMode):
    """Stops a builtin once it has parsed its arguments. Only that parser knows which of them may override the call."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> _Parsed:
        return _Parsed(types)


def call(wrapper: Function, original: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """UNTOUCHED where nothing overrides the call after all, as for a subclass in the data of `torch.tensor`."""
    operands = operands_of(args, kwargs)
    if not inspect.isfunction(original):
        with _ParseOnly():
            answer = original(*args, **kwargs)
        if type(answer) is not _Parsed:  # No mode gets to see this builtin, so it has run.
            return answer
        operands = [None, *(each for each in operands if type(each) in answer.overriding_types)]
    return handle_torch_function(wrapper, operands, *args, **kwargs) if has_torch_function(operands) else UNTOUCHED
