"""Keeps repairs right, and healthy programs the same, under torch's compilers and tracers."""

from __future__ import annotations

import inspect
from typing import Any

import torch
from torch import Tensor

from dtype_autofix.wrapping import Function, housed_with, passing_for

dynamo_is_tracing = getattr(getattr(torch, "compiler", None), "is_dynamo_compiling", None) or torch._utils.is_compiling
# Inductor drops an assertion that has no message, and torch 2.0 cannot give it one.
_CAN_ASSERT_IN_GRAPH = "msg" in torch.ops.aten._assert_async.overloads()


def is_symbolic(tensor: Tensor) -> bool:
    return type(tensor).__name__ in ("FakeTensor", "FunctionalTensor")


def values_are_hidden(tensor: Tensor) -> bool:
    return (
        dynamo_is_tracing()
        or is_symbolic(tensor)
        or tensor.is_meta
        or (tensor.is_cuda and torch.cuda.is_current_stream_capturing())
    )


def holds(condition: Tensor, otherwise: str) -> bool:
    """Whether a repair's precondition is true. A graph cannot branch on it, so there it is asserted as it runs."""
    if values_are_hidden(condition):
        if _CAN_ASSERT_IN_GRAPH:
            torch._assert_async(condition, "dtype-autofix: " + otherwise)
        return _CAN_ASSERT_IN_GRAPH
    return read(condition) is True


def read(scalar: Tensor) -> Any:
    """None under vmap and make_fx, which have values but do not let them steer a program."""
    try:
        return scalar.item()
    except RuntimeError:
        return None


def no_frame_of_its_own(helper: Function, host: Function) -> Function:
    """Let a wrapper of `host` call `helper` from code that torch.compile leaves uncompiled.

    Dynamo would otherwise compile the helper as a frame of its own, which adds graphs to a healthy program.
    """
    is_tracing, set_eval_frame = dynamo_is_tracing, torch._C._dynamo.eval_frame.set_eval_frame

    def call(*args: Any) -> Any:
        if is_tracing():
            return helper(*args)
        previous = set_eval_frame(None)
        try:
            return helper(*args)
        finally:
            set_eval_frame(previous)

    return housed_with(host, call)


def passing_for_builtin(original: Function, wrapper: Function, qualified_name: str) -> Function:
    """Like `passing_for`, for a function that TorchScript knows as an operator. Most are written in C++.

    Bind the result to every name that the builtin has, so that `func is F.name` tests and pickling still hold.
    """
    is_python = inspect.isfunction(inspect.unwrap(original))
    function = passing_for(original, wrapper, host=original if is_python else torch.nn.functional.relu)
    # Pickle finds a function by these. A method of Tensor comes with those of the C++ base class.
    function.__qualname__ = qualified_name
    if qualified_name.startswith("Tensor."):
        function.__module__ = "torch"
    if operator := torch.jit._builtins._find_builtin(original):
        torch.jit._builtins._register_builtin(function, operator)
    return function


def without_bound_self(args: tuple[Any, ...], original: Function) -> tuple[Any, ...]:
    """A builtin that is kept as a class attribute does not bind self, but the function that stands for it does."""
    if not args or isinstance(args[0], (Tensor, str, tuple, list)):
        return args
    for owner in type(args[0]).__mro__:
        for value in vars(owner).values():
            if type(value) is type(read) and getattr(value, "__wrapped__", None) is original:
                return args[1:]
    return args
