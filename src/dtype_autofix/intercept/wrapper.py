"""The one function that stands in the place of every target. It is the frame of ours that tracebacks show.

It is a plain function, and not a wrapt proxy: torch.compile silently drops a proxy, and a bound one can be neither
pickled nor copied. For a builtin function it is held by an `Unbound`.
"""

from __future__ import annotations

import functools
from types import BuiltinFunctionType, FunctionType
from typing import Any

from dtype_autofix.context import dynamo
from dtype_autofix.intercept.calls import UNTOUCHED, Function


def build(target: Any, original: Function, name: str, namespace: dict[str, Any] | None = None) -> Function:
    # The wrapper may be given another module's globals, so it uses none.
    call_without_dynamo, untouched = dynamo.call_without_dynamo, UNTOUCHED

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if (needs_precheck := target.needs_precheck) and needs_precheck(args, kwargs):
            outcome = call_without_dynamo(target.precheck, args, kwargs)
            if outcome is not untouched:
                return outcome
        try:
            return original(*args, **kwargs) if kwargs else original(*args)
        except Exception as error:
            outcome = call_without_dynamo(target.repair, args, kwargs, error)
            if outcome is untouched:
                raise
            return outcome

    # Each wrapper gets code of its own, since dynamo tells functions apart by their code.
    code = wrapper.__code__.replace(co_name=name)
    named = FunctionType(code, namespace or globals(), name, None, wrapper.__closure__)
    holder = Unbound(named, original) if type(original) is BuiltinFunctionType else named
    dynamo.skip_frames_of(named)
    return functools.update_wrapper(holder, original)


class _PosesAsABuiltinType(type):
    @property  # type: ignore[misc]
    def __mro__(cls) -> tuple[type, ...]:
        """YAML's dumpers choose by this, and write a builtin as its name. As an object, it would make them fail."""
        return BuiltinFunctionType.__mro__


class Unbound(metaclass=_PosesAsABuiltinType):
    """Holds the wrapper of a builtin function, and like that builtin is no descriptor.

    As a class's attribute, a plain function would be given `self`, and an Enum would make no member of it.
    """

    __slots__ = ("__call__", "__dict__", "__weakref__")  # A call goes straight to the function in the slot.

    def __init__(self, wrapper: Function, original: Function) -> None:
        self.__call__, self.__wrapped__ = wrapper, original

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """fx, TorchScript and `inspect` ask `isinstance` whether a function is a builtin."""
        return BuiltinFunctionType

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __repr__(self) -> str:
        return repr(self.__wrapped__)

    def __reduce__(self) -> str:
        """pickle finds it by its name, and a copy of it is itself."""
        return self.__qualname__
