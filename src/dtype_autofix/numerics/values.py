"""Checks the values that a repair depends on, in eager code and in graphs."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from dtype_autofix.context import shards, tracers
from dtype_autofix.core.events import PREFIX
from dtype_autofix.core.gates import has_release
from dtype_autofix.core.tensors import base_of
from dtype_autofix.intercept.calls import Decline
from dtype_autofix.intercept.guard import is_out_of_memory

# Older releases of inductor drop _assert_async without a word.
_GRAPHS_KEEP_ASSERTIONS = has_release("torch", ">=2.13")
_SHARDED = (
    "the repair depends on the tensor's values, and this is a DTensor. Each rank would see other values, and might "
    "decide otherwise."
)


def can_be_read(tensor: Tensor) -> bool:
    return not (shards.is_sharded(tensor) or tracers.values_are_hidden(tensor))


def readable(tensor: Tensor) -> Tensor:
    """For a tensor whose values have to be checked. It comes before the check, which might be a collective."""
    if shards.is_sharded(tensor):
        raise Decline(_SHARDED)
    return tensor


def read(tensor: Tensor) -> Any:
    """The tensor as Python numbers. None in a graph, under vmap or on shards, where values cannot steer a program."""
    if not can_be_read(tensor):
        return None
    try:
        return tensor.tolist() if tensor.dim() else tensor.item()
    except RuntimeError:
        return None


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Hides a look at the program's values from the modes and tracers that the program may have entered.

    Unlike a repair, such a look must not end the program by running out of memory.
    """
    trace = torch._C._get_tracing_state()
    try:
        torch._C._set_tracing_state(None)
        with torch._C.DisableTorchFunction(), _disable_current_modes():
            yield
    except Exception as error:
        if is_out_of_memory(error):
            raise RuntimeError("there was no room for a check") from None
        raise
    finally:
        torch._C._set_tracing_state(trace)


@contextlib.contextmanager
def _under(kind: type) -> Iterator[None]:
    guard = kind()  # In torch 2.0 it is no context manager, and acts for as long as it lives.
    try:
        with guard if hasattr(guard, "__enter__") else contextlib.nullcontext():
            yield
    finally:
        del guard


def require(condition: Tensor, value: Tensor, otherwise: str, by_hand: str = "") -> Tensor:
    """`value`, if the condition holds. If not, the rule declines. A graph cannot branch, so it raises as it runs."""
    is_batched = not tracers.values_are_hidden(condition) and torch._C._functorch.is_functorch_wrapped_tensor(condition)
    holds = _holds_for_the_whole_batch(condition) if is_batched else read(condition)
    if holds is not None:
        if not holds:
            raise Decline(otherwise, by_hand)
        return value
    message = f"{PREFIX} {Decline(otherwise, by_hand)}"
    if _GRAPHS_KEEP_ASSERTIONS or not tracers.is_symbolic(condition):
        _assert_on_the_device(condition, message)
        return value
    _define_operator()
    # The product keeps the check from being removed as dead code.
    return value * torch.ops.dtype_autofix.require(condition, message)


def _assert_on_the_device(condition: Tensor, message: str) -> None:
    """The host does not wait for it, so it can be captured in a CUDA graph. Without a message, inductor drops it."""
    torch._assert_async(condition, *([message] if has_release("torch", ">=2.1") else []))


def _holds_for_the_whole_batch(condition: Tensor) -> bool:
    while torch._C._functorch.is_functorch_wrapped_tensor(condition):
        condition = torch._C._functorch.get_unwrapped(condition)
    with _under(torch._C._DisableFuncTorch):
        return bool(condition.all())


@functools.cache
def _define_operator() -> Any:
    def check(condition: Tensor, message: str) -> Tensor:
        if condition.is_cuda:
            _assert_on_the_device(condition, message)
        elif not condition:
            raise RuntimeError(message)
        return condition.clone()

    library = torch.library.Library("dtype_autofix", "DEF")
    library.define("require(Tensor condition, str message) -> Tensor")
    library.impl("require", check, "CompositeExplicitAutograd")
    library.impl("require", lambda condition, message: torch.empty_like(condition), "Meta")
    return library


def require_zeros_and_ones(tensor: Tensor, otherwise: str, by_hand: str = "") -> Tensor:
    if tensor.dtype is torch.bool:
        return tensor
    return require(((readable(tensor) == 0) | (tensor == 1)).all(), tensor, otherwise, by_hand)


class LastVerdict:
    """What was last read from a tensor. The layers of a model share their mask, so the device is waited for once."""

    def __init__(self) -> None:
        self._last: tuple[Any, Any, Any] = (lambda: None, None, None)

    def of(self, tensor: Tensor, measure: Callable[[Tensor], Tensor]) -> Any:
        if not can_be_read(tensor):
            return None
        base, state, verdict = self._last
        if state is None or base() is not base_of(tensor) or state != _state_of(tensor):
            self.keep(tensor, verdict := read(measure(tensor)))
        return verdict

    def keep(self, tensor: Tensor, verdict: Any) -> None:
        if verdict is not None and can_be_read(tensor):
            self._last = (weakref.ref(base_of(tensor)), _state_of(tensor), verdict)


def _state_of(tensor: Tensor) -> tuple[Any, ...] | None:
    """None where torch may not count the writes: in inference mode, and on the CPU, where NumPy can make them."""
    if tensor.is_inference() or tensor.is_cpu:
        return None
    return (tensor._version, tensor.shape, tensor.stride(), tensor.storage_offset())
