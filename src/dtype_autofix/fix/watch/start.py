"""Shows every call of torch, on every thread, to the graph of values."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from dtype_autofix.context import dynamo
from dtype_autofix.core import events
from dtype_autofix.fix.watch import layer_calls, places, records, repairs, steps
from dtype_autofix.intercept import faults, targets
from dtype_autofix.intercept.calls import BEFORE, Call, Plan
from dtype_autofix.intercept.guard import FAILED, guarded

_METADATA = """
    size dim numel stride __len__ __hash__ __set__ is_contiguous is_floating_point is_complex is_pinned get_device
    ndimension nelement storage_offset requires_grad_ register_hook retain_grad _set_grad_enabled device
    _has_compatible_shallow_copy_type
"""
_READ_NO_NUMBERS = frozenset(_METADATA.split())
_VIEWS = ("T", "mT", "data")


class Watcher(TorchFunctionMode):
    """torch turns a mode off while the mode makes a call, so a repair's own casts are never seen."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call = Call(func, args, kwargs or {})
        name = getattr(func, "__name__", "")
        if name == "__get__":
            name = getattr(func.__self__, "__name__", "")
            if name == "dtype" and steps.may_begin() and not places.is_in_a_repair():
                guarded("fix", steps.read_dtype, args[0])
            if name not in _VIEWS:
                return call.run()
        return call.run() if not name or name in _READ_NO_NUMBERS else _follow(call, name)


def _follow(call: Call, name: str) -> Any:
    if not steps.may_begin() or places.is_in_a_repair():
        return call.run()
    with torch._C.DisableTorchFunction():
        step = guarded("fix", steps.Step, call, name)
    if step is FAILED:
        return call.run()
    with step:
        result = call.run()
    with torch._C.DisableTorchFunction():
        guarded("fix", step.finish, result)
    return result


def _follow_a_constructor(call: Call) -> Plan:
    """No mode is shown these."""
    return Plan(call=call._replace(function=functools.partial(_construct, call.function)))


def _construct(function: Callable[..., Tensor], /, *args: Any, **kwargs: Any) -> Any:
    return _follow(Call(function, args, kwargs), function.__name__)


def _enter() -> Callable[[], None]:
    mode = Watcher()
    mode.__enter__()
    return functools.partial(mode.__exit__, None, None, None)


@functools.cache
def watch() -> None:
    records.write("watched")
    faults.repair_subscribers.append(repairs.on_repair)
    events.fault_subscribers.append(repairs.on_announcement)
    for name in "from_numpy", "frombuffer":
        targets.add_internal_hook(torch, name, BEFORE, _follow_a_constructor)
    targets.add_internal_hook(torch.nn.Module, "__call__", BEFORE, layer_calls.follow)
    targets.add_internal_hook(threading.Thread, "_bootstrap_inner", BEFORE, lambda call: Plan(cleanup=_enter()))
    _enter()


dynamo.skip_frames_of(Watcher.__torch_function__)
