"""Hands a call to the modes and subclasses that torch would hand it to, under the name of its wrapper.

A function of `torch` or `_VF` would name its own old self, so `func is torch.matmul` would be false in an override.
"""

from __future__ import annotations

import inspect
from typing import Any, NamedTuple

from torch.overrides import TorchFunctionMode, handle_torch_function, has_torch_function

from dtype_autofix.context import dynamo
from dtype_autofix.intercept.calls import UNTOUCHED, Function

_SEQUENCES = (list, tuple)
_NO_OPERANDS = (None,)
"""`has_torch_function` finds no mode for an empty sequence."""


@dynamo.skip_frames_of
def may_apply(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether a mode is on, or an argument has a `__torch_function__`."""
    if len(args) == 1 and type(args[0]) in _SEQUENCES and "out" not in kwargs:  # As torch.cat is called in each layer.
        return has_torch_function(args[0] or _NO_OPERANDS)
    values = (*args, *kwargs.values()) if kwargs else args
    for value in values:
        if issubclass(type(value), _SEQUENCES) and has_torch_function(value):
            return True
    return has_torch_function(values or _NO_OPERANDS)


def operands_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    values = (*args, *kwargs.values())
    return [each for value in values for each in (value if issubclass(type(value), _SEQUENCES) else [value])]


class _Parsed(NamedTuple):
    overriding_types: tuple[type, ...]


class _ParseOnly(TorchFunctionMode):
    """Stops a builtin once it has parsed its arguments. Only that parser knows which of them may override the call."""

    def __init__(self, builtin: Function) -> None:
        self._name = builtin.__name__

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # The parser makes calls of its own, such as __index__.
        return _Parsed(types) if func.__name__ == self._name else func(*args, **(kwargs or {}))


def call(wrapper: Function, original: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """UNTOUCHED where nothing overrides the call after all, as for a subclass in the data of `torch.tensor`."""
    operands = operands_of(args, kwargs)
    if not inspect.isfunction(original):
        try:
            with _ParseOnly(original):
                answer = original(*args, **kwargs)
        except TypeError:  # A mode is given the call all the same, so that a repair of it has that mode's changes.
            answer = _Parsed(())
        if type(answer) is not _Parsed:  # No mode gets to see this builtin, so it has run.
            return answer
        operands = [each for each in operands if type(each) in answer.overriding_types] or [*_NO_OPERANDS]
    return handle_torch_function(wrapper, operands, *args, **kwargs) if has_torch_function(operands) else UNTOUCHED
