"""Repeats a repair without having the call refused again, since a refusal costs far more than most repairs.

This is the hot path of a repaired program, so it asks no rule and walks no stack.
"""

from __future__ import annotations

import sys
from types import CodeType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dtype_autofix.core import callsites, events
from dtype_autofix.intercept import faults, tracing
from dtype_autofix.intercept.calls import Call, Function, Plan, Rule
from dtype_autofix.intercept.dispatch import UNTOUCHED

_MAX_SHORTCUTS = 64
_saved_tensor_hooks = getattr(torch._C._autograd, "_top_saved_tensors_default_hooks", None)


class _Shortcut(NamedTuple):
    depth: int
    code: CodeType
    instruction: int
    """These three tell the user's statement, which the notice and the test for a fallback were about."""
    steps: list[tuple[int | str, Function]]
    finish: Function | None
    repairs: list[events.Fault]


class Shortcuts:
    """The repairs that one target has made, by everything that their refusal can depend on."""

    def __init__(self, by_sizes: bool) -> None:
        """`by_sizes` is for an operator that picks its kernel by sizes and options, and refuses only some."""
        self._by_sizes = by_sizes
        self.misses_in_a_row = 0
        self._known: dict[tuple[Any, ...], list[_Shortcut]] = {}

    def add(self, wrapper: CodeType, call: Call, rule: Rule, plan: Plan) -> None:
        if not plan.mend or call.tracer or _is_watched():
            return
        frame, user, depth = sys._getframe(), callsites.users_frame(), 0
        while frame.f_code is not wrapper:
            frame = frame.f_back  # type: ignore[assignment]
        while frame is not user:
            frame, depth = frame.f_back, depth + 1  # type: ignore[assignment]
        if sum(map(len, self._known.values())) >= _MAX_SHORTCUTS:
            self._known.clear()
        steps = [(call.place_of(name), step) for name, step in plan.mend.items()]
        shortcut = _Shortcut(depth, user.f_code, user.f_lasti, steps, plan.finish, faults.of(plan, rule, call))
        others = self._known.setdefault(_key(call.args, call.kwargs, self._by_sizes), [])
        self.misses_in_a_row = 0
        others[:] = [shortcut, *(other for other in others if other[:3] != shortcut[:3])]

    def take(self, function: Function, args: tuple[Any, ...], kwargs: dict[str, Any], wrapper_depth: int) -> Any:
        """If anything goes wrong, the call takes the long way, which knows what to do about it."""
        try:
            for depth, code, instruction, steps, finish, repairs in self._known.get(
                _key(args, kwargs, self._by_sizes), ()
            ):
                frame = _frame_at(wrapper_depth + depth + 1)
                if frame is None or frame.f_code is not code or frame.f_lasti != instruction or _is_watched():
                    continue
                mended, keywords = list(args), kwargs and dict(kwargs)
                for place, step in steps:
                    holder: Any = keywords if type(place) is str else mended
                    holder[place] = step(holder[place])
                result = function(*mended, **keywords)
                self.misses_in_a_row = 0
                for fault in repairs:
                    events.publish(fault)
                return finish(result) if finish else result
        except Exception:
            pass
        self.misses_in_a_row += 1
        return UNTOUCHED


def _frame_at(depth: int) -> Any:
    try:
        return sys._getframe(depth + 1)
    except ValueError:
        return None


def _key(args: tuple[Any, ...], kwargs: dict[str, Any], by_sizes: bool) -> tuple[Any, ...]:
    key: list[Any] = [*kwargs]
    device = None
    for value in (*args, *kwargs.values()) if kwargs else args:
        key.append(type(value))
        if isinstance(value, Tensor):
            key += value.dtype, value.shape if by_sizes else not value.ndim  # torch promotes a scalar.
            device = device or value.device
        elif type(value) is tuple or type(value) is list:
            key.append(_key(value, {}, by_sizes))  # type: ignore[arg-type]
        elif by_sizes:
            key.append(value)
    return (device, device and torch._C._is_any_autocast_enabled() and tracing.autocast_dtype(device.type), *key)


def _is_watched() -> bool:
    """A dispatch mode may accept the call. Checkpointing counts the tensors that a refused attempt saves."""
    if torch._C._len_torch_dispatch_stack():
        return True
    return torch.is_grad_enabled() and (_saved_tensor_hooks is None or _saved_tensor_hooks(True) is not None)
