"""The dispatch mode. It runs each operator as it is, and then shows it to the checks."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _pop_mode

from dtype_autofix.context import dynamo
from dtype_autofix.diagnose import (
    findings,
    float64_spread,
    float_masks,
    imaginary_parts,
    lost_updates,
    no_gradient,
    nonfinite,
    operators,
    origins,
    places,
    running_statistics,
    tags,
    whole_numbers,
    wrapped_integers,
)
from dtype_autofix.intercept.guard import FAILED, guarded

_CHECKS = (
    origins,
    no_gradient,
    whole_numbers,
    wrapped_integers,
    lost_updates,
    running_statistics,
    nonfinite,
    float64_spread,
    float_masks,
    imaginary_parts,
)
_BITWISE = frozenset(["bitwise_and", "bitwise_or", "bitwise_xor"])
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_depth = torch._C._len_torch_dispatch_stack


class Shadows(Protocol):
    def prepare(self, function: Any, args: Any, kwargs: Any) -> Callable[[Any], Any] | None:
        """Before an operator runs. What this returns is then given the result."""

    def take_a_turn(self) -> Callable[[], None]:
        """Keeps other threads' operators waiting. The result undoes it."""

    def make_room(self, error: Exception) -> bool:
        """Whether they have freed memory for an operator that has failed with this error."""

    def pause(self) -> Callable[[], Any]:
        """For compiled code. The result undoes it."""


shadows: Shadows | None = None
"""Only `--precision` has them."""


class Watcher(TorchDispatchMode):
    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """The mode is off wherever dynamo is on, so it can do without that wrapper, which is slow."""
        return False

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, operator = kwargs or {}, operators.of(function)
        if operator and operator.name in _BITWISE and _has_a_number_for_a_tensor(function, args):
            return function.overloadpacket(*args, **kwargs)
        # Any mode that is left is one of torch's own tracers, which would record the checks.
        if _depth() or (operator and types and _has_a_subclass(types)):
            return function(*args, **kwargs)
        if operator is None:
            if shadows:
                shadows.prepare(function, args, kwargs)
            return function(*args, **kwargs)
        if operator.is_composite and operators.are_dense(args):
            return self._in_parts(operator, args, kwargs)
        if operator.is_a_view:
            return function(*args, **kwargs)
        steps = guarded("diagnose", _prepare, operator, args, kwargs)
        try:
            result = _with_shadows(shadows, operator, args, kwargs) if shadows else function(*args, **kwargs)
        except Exception as error:
            guarded("diagnose", origins.keep_refusal, error, args)
            raise
        if steps and steps is not FAILED:
            guarded("diagnose", check, steps, result)
        return result

    def _in_parts(self, operator: operators.Operator, args: Any, kwargs: Any) -> Any:
        """Autograd splits such an operator into its parts, but inference mode leaves it whole."""
        # Autocast is off inside a mode. The parts need it again, unless it has already dealt with the whole.
        is_done = operator.autocast_devices and operators.device_type_of(args) in operator.autocast_devices
        with contextlib.nullcontext() if is_done else torch.overrides.enable_reentrant_dispatch():
            torch._C._push_on_torch_dispatch_stack(self)
            try:
                return operator.function._op_dk(_COMPOSITE, *args, **kwargs)
            finally:
                _pop_mode()


# It must outlive its place on the stack: torch 2.4 frees a mode as it pops the last reference, and then returns it.
_WATCHER = Watcher()


def _with_shadows(shadows: Shadows, operator: operators.Operator, args: Any, kwargs: Any) -> Any:
    end_turn = shadows.take_a_turn()
    try:
        follow = shadows.prepare(operator.function, args, kwargs)
        try:
            result = operator.function(*args, **kwargs)
        except Exception as error:
            follow = None  # It holds twins.
            # An operator for lists may have written to some of them already.
            if not shadows.make_room(error) or (operator.is_for_lists and operator.is_in_place):
                raise
            result = operator.function(*args, **kwargs)
        if follow:
            follow(result)
        return result
    finally:
        end_turn()


def _has_a_number_for_a_tensor(function: Any, args: Any) -> bool:
    """torch 2.0 hands `x | 1` to a mode as the overload for two tensors, which then refuses the number."""
    return not isinstance(args[1], torch.Tensor) and "Scalar" not in function.name()


def _has_a_subclass(types: Any) -> bool:
    if names := [kind.__name__ for kind in types if kind not in (torch.Tensor, torch.nn.Parameter)]:
        findings.cannot_watch(f"operators on a {names[0]}")
    return bool(names)


def _prepare(operator: operators.Operator, args: Any, kwargs: Any) -> list[operators.Step]:
    with torch._C.DisableTorchFunction():
        steps = operators.steps_of(operator, args, kwargs)
        if steps and "out" in steps[0].kwargs:
            steps[0].copy_what_out_overwrites()
        for step in steps if operator.is_in_place else ():
            for each in wrapped_integers, lost_updates, nonfinite:
                each.look_before(step)
    return steps


def check(steps: list[operators.Step], result: Any) -> None:
    with torch._C.DisableTorchFunction():
        places.remember_for_backward(steps[0].inputs)
        for index, step in enumerate(steps):
            for output in step.outputs_in(result, index):
                tags.begin_output(step, output)
                for each in _CHECKS:
                    each.look(step, output)
        if type(result) is float:
            nonfinite.look_at_a_read(steps[0], result)


def is_on() -> bool:
    """False where it is paused, or where the program has entered a mode of its own."""
    return _depth() == 1 and type(torch._C._get_dispatch_stack_at(0)) is Watcher


def _do_nothing() -> None:
    pass


def enter() -> Callable[[], Any]:
    """Watch this thread. The result undoes that. `with` would also set flags that torch shares between threads."""
    if _depth():  # The threads of gevent share one stack of modes.
        return _do_nothing
    torch._C._push_on_torch_dispatch_stack(_WATCHER)
    return leave


def leave() -> Callable[[], Any]:
    """Stop watching this thread, unless the program has entered a mode of its own. The result undoes that."""
    if not is_on():
        return _do_nothing
    _pop_mode()
    return enter


dynamo.skip_frames_of(Watcher.__torch_dispatch__)
