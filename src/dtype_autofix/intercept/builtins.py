"""Wraps one of torch's builtins, or a method of Tensor, under every name that it has."""

from __future__ import annotations

import functools
import inspect
import operator
import sys
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from dtype_autofix.intercept import compilers, dispatch, dynamo, fallbacks, tracing
from dtype_autofix.intercept.calls import Call, Function
from dtype_autofix.intercept.guard import FAILED, guarded
from dtype_autofix.intercept.targets import Target

_NAMESPACES = ("functional", "nn.functional", "linalg", "fft", "special")
_PRIVATE_NAMESPACES = ("_C", "_C._nn", "_C._linalg", "_C._fft", "_C._special")
_MAX_REMEMBERED = 512
_has_override = torch.overrides.has_torch_function


class Builtin(Target):
    def __init__(self, owner: Any, name: str, original: Function) -> None:
        self._is_method = isinstance(owner, type)
        # The others tell modes and subclasses their own old self, so `func is torch.matmul` would be false there.
        self._names_its_wrapper = not inspect.isfunction(original) and getattr(original, "__module__", "") != "torch"
        self._refused_before: dict[tuple[Any, ...], Any] = {}
        super().__init__(owner, name, original)
        self.places = self.places if self._is_method else _places(owner, name, original)
        # pickle and fx find a function by these.
        home, name = self.places[0]
        self.wrapper.__module__ = "torch._tensor" if self._is_method else home.__name__
        self.wrapper.__qualname__ = f"Tensor.{name}" if self._is_method else name
        compilers.introduce(self.wrapper, original)

    def _build(self, name: str) -> Function:
        target, original, outside, untouched = self, self.original, dynamo.outside, dispatch.UNTOUCHED
        has_override, plain = _has_override, Tensor
        dispatch_modes, jit_is_tracing = torch._C._len_torch_dispatch_stack, torch._C._is_tracing

        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if (
                not (args and type(args[0]) is plain)
                or has_override(args)
                or (kwargs and has_override((*kwargs.values(),)))
                or target.looks_first
                or dispatch_modes()
                or jit_is_tracing()
            ):
                # A builtin that is kept as a class attribute does not bind self, but a function does.
                if args and not isinstance(args[0], plain) and outside(_keeps, type(args[0]), path):
                    return target.wrapper(*args[1:], **kwargs)
                if dynamo.is_tracing():
                    return original(*args, **kwargs)
                # A mode or a subclass goes first. If it makes the call, the call comes by here again.
                if overriders := outside(_overriders, args, kwargs):
                    if target._names_its_wrapper:
                        return original(*args, **kwargs)
                    return torch.overrides.handle_torch_function(target.wrapper, overriders, *args, **kwargs)
                outcome = outside(target.look_first, args, kwargs)
                if outcome is not untouched:
                    return outcome
            try:
                return original(*args, **kwargs)
            except Exception as error:
                outcome = outside(target.repair, args, kwargs, error)
                if outcome is untouched:
                    raise
                return outcome

        path = f"Tensor.{name}" if self._is_method else original.__name__
        return self.named(wrapper, path, globals())

    def look_first(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        tracer = guarded("the test for tracers", tracing.tracer, args, kwargs)
        if tracer is FAILED:
            return dispatch.UNTOUCHED
        if tracer:
            return dispatch.attempt(self.rules, Call(self.original, args, kwargs, tracer))
        if self._refused_before and _signature(args, kwargs) in self._refused_before:
            outcome = dispatch.repair(self.rules, Call(self.original, args, kwargs), None)
            if outcome is not dispatch.UNTOUCHED:
                return outcome
        return dispatch.look_first(self.rules, self.original, args, kwargs)

    def repair(self, args: tuple[Any, ...], kwargs: dict[str, Any], error: Exception) -> Any:
        outcome = super().repair(args, kwargs, error)
        # A refusal costs more than most repairs, so the same call is mended first from now on.
        if outcome is not dispatch.UNTOUCHED and (signature := _signature(args, kwargs)):
            if len(self._refused_before) >= _MAX_REMEMBERED:
                self._refused_before.clear()
            self._refused_before[signature] = fallbacks.calling_frame().f_code  # Its id is part of the signature.
            self.looks_first = True
        return outcome


def _signature(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...] | None:
    signature = guarded("the memory of refusals", _everything_that_a_refusal_depends_on, args, kwargs)
    return None if signature is FAILED else signature


def _everything_that_a_refusal_depends_on(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...] | None:
    if tracing.refusal_is_observed():
        return None
    frame, device = fallbacks.calling_frame(), None
    parts: list[Any] = [id(frame.f_code), frame.f_lasti, *kwargs]
    for value in _flattened(args, kwargs):
        if isinstance(value, Tensor):
            if value.is_nested:  # It has no shape.
                return None
            device = value.device
            parts += type(value), value.dtype, device, value.shape, value.layout
        elif value is None or type(value) in (int, float, bool, str, torch.dtype):
            parts += type(value), value
        else:
            return None
    return (*parts, device and tracing.autocast_dtype(device.type))


def _flattened(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    values: list[Any] = []
    for value in (*args, *kwargs.values()) if kwargs else args:
        if type(value) is tuple or type(value) is list:
            values += value
        else:
            values.append(value)
    return values


def _overriders(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """Empty if no mode or subclass has a say. Plain tensors are left out, as they are when C++ hands a call over."""
    values = _flattened(args, kwargs)
    return [None, *(value for value in values if type(value) is not Tensor)] if _has_override(values) else []


@dynamo.runs_when_traced
def _keeps(kind: type, path: str) -> bool:
    if kind.__module__ in ("builtins", "torch"):
        return False
    codes = (value.__code__ for owner in kind.__mro__ for value in vars(owner).values() if inspect.isfunction(value))
    return any(code.co_name == path and code.co_filename == __file__ for code in codes)


def _places(owner: Any, name: str, original: Function) -> list[tuple[Any, str]]:
    """Every name of the builtin, beginning with the one that it gives for itself."""
    places = _places_by_id()[id(original)]
    if getattr(torch._C._VariableFunctions, original.__name__, None) is original:
        places = [*places, (torch._VF, original.__name__)]
    home = sys.modules.get(original.__module__)
    return sorted(places or [(owner, name)], key=lambda place: (place[0] is not home, place[1] != original.__name__))


@functools.cache
def _places_by_id() -> dict[int, list[tuple[Any, str]]]:
    modules = [torch, *operator.attrgetter(*_NAMESPACES, *_PRIVATE_NAMESPACES)(torch)]
    places = defaultdict(list)
    for owner in (*modules, getattr(torch.nn.modules.rnn, "_rnn_impls", {})):
        for name, value in (owner if isinstance(owner, dict) else vars(owner)).items():
            if inspect.isbuiltin(value):
                places[id(value)].append((owner, name))
    return places
