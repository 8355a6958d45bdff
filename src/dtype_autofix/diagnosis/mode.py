"""The dispatch mode. It hands each operator that can be checked to the collector, and runs any other as it is."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _pop_mode

from dtype_autofix.context import autocast, dynamo
from dtype_autofix.core.tensors import tensors_in
from dtype_autofix.diagnosis.operators import Operator, operator_for
from dtype_autofix.diagnosis.plain_tensors import PLAIN_TYPES

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_depth = torch._C._len_torch_dispatch_stack


class Receiver(Protocol):
    def run_and_check(self, operator: Operator, args: Any, kwargs: Any) -> Any: ...

    def before_an_unchecked_operator(self, function: Any, args: Any) -> None: ...

    def run_on_a_subclass(self, kind: type, operator: Operator, args: Any, kwargs: Any) -> Any: ...


class _Composite(threading.local):
    """What is known of the composite operator whose parts are running."""

    is_under_autocast = False


_whole = _Composite()


class OperatorMode(TorchDispatchMode):
    supports_higher_order_operators = True
    receiver: Receiver | None = None
    """Without one the mode is inert, as on a thread that has outlived its session."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """The mode is off wherever dynamo is on, so it can do without that wrapper, which is slow."""
        return False

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, operator, receiver = kwargs or {}, operator_for(function), self.receiver
        if operator and operator.is_a_view and not (types or operator.is_composite):  # Nearly half of all calls.
            return operator.kernel(*args, **kwargs)
        if operator and operator.is_bitwise and _has_a_number_for_a_tensor(function, args):
            return function.overloadpacket(*args, **kwargs)
        # Any mode that is left is one of torch's own tracers, which would record the checks.
        if receiver is None or _depth():
            return (operator.run if operator else function)(*args, **kwargs)
        if operator is None:
            receiver.before_an_unchecked_operator(function, args)
            return function(*args, **kwargs)
        for kind in types:
            if kind not in PLAIN_TYPES:
                return receiver.run_on_a_subclass(kind, operator, args, kwargs)
        if operator.is_composite and _are_dense(args):
            return self._run_in_parts(operator, args, kwargs)
        return (
            operator.kernel(*args, **kwargs) if operator.is_a_view else receiver.run_and_check(operator, args, kwargs)
        )

    def _run_in_parts(self, operator: Operator, args: Any, kwargs: Any) -> Any:
        """Split a composite operator, as autograd does. Inference mode would leave it whole."""
        # Autocast is off inside a mode. The parts need it again, unless it has already dealt with the whole.
        is_cast = operator.autocast_devices and _device_type_of(args) in operator.autocast_devices
        was_under_autocast = _whole.is_under_autocast
        _whole.is_under_autocast = was_under_autocast or bool(is_cast and is_under_autocast())
        with contextlib.nullcontext() if is_cast else torch.overrides.enable_reentrant_dispatch():
            torch._C._push_on_torch_dispatch_stack(self)
            try:
                return operator.function._op_dk(_COMPOSITE, *args, **kwargs)
            finally:
                _pop_mode()
                _whole.is_under_autocast = was_under_autocast


MODE = OperatorMode()
"""There is only one, which outlives its place on the stack: torch 2.4 frees a mode as it pops the last reference."""
dynamo.skip_frames_of(OperatorMode.__torch_dispatch__)


def _has_a_number_for_a_tensor(function: Any, args: Any) -> bool:
    """torch 2.0 hands `x | 1` to a mode as the overload for two tensors, which then refuses the number."""
    return not isinstance(args[1], torch.Tensor) and "Scalar" not in function.name()


def _are_dense(args: Any) -> bool:
    return all(each.layout is torch.strided and not each.is_nested for each in args if isinstance(each, torch.Tensor))


def _device_type_of(args: Any) -> str | None:
    return next((tensor.device.type for tensor in tensors_in(args)), None)


def is_under_autocast() -> bool:
    """Whether the program had autocast on as it called the running operator. It can only be asked inside the mode."""
    with torch.overrides.enable_reentrant_dispatch():
        return _whole.is_under_autocast or autocast.is_on()


def is_on() -> bool:
    """False where the mode is paused, or where the program has entered a mode of its own."""
    return _depth() == 1 and torch._C._get_dispatch_stack_at(0) is MODE


def foreign_mode() -> Any:
    """The program's own mode, if this thread has one that keeps ours from being entered."""
    return lowest if _depth() and (lowest := torch._C._get_dispatch_stack_at(0)) is not MODE else None


def _do_nothing() -> None:
    pass


def enter() -> Callable[[], Any]:
    """Watch this thread, and return a function that undoes that. `with` would also set flags that threads share."""
    if _depth():  # The threads of gevent share one stack of modes.
        return _do_nothing
    torch._C._push_on_torch_dispatch_stack(MODE)
    return leave


def leave() -> Callable[[], Any]:
    """Stop watching this thread, unless it has entered a mode of its own, and return a function that undoes that."""
    if not is_on():
        return _do_nothing
    _pop_mode()
    return enter
