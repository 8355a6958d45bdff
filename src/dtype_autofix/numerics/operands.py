"""Finds a call's tensors without knowing its parameters, so that one rule can serve a whole table of operators."""

from __future__ import annotations

import functools
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from dtype_autofix.core.tensors import tensors_in
from dtype_autofix.intercept.calls import Call, Function
from dtype_autofix.numerics import casting, narrowing


def by_place(call: Call) -> dict[Any, Any]:
    return {**dict(enumerate(call.args)), **call.kwargs}


def floats_of(call: Call) -> list[Tensor]:
    """Empty if any operand is of a kind that has dtype rules of its own."""
    tensors = list(tensors_in(list(by_place(call).values())))
    floats = [tensor for tensor in tensors if tensor.is_floating_point()]
    return floats if all(map(casting.is_castable, tensors)) and all(map(casting.is_float, floats)) else []


def casts(call: Call, dtype: torch.dtype, places: Collection[Any] | None = None) -> dict[Any, Function]:
    """The casts that give the float operands this dtype."""
    cast = narrowing.to(dtype, call)
    return {
        place: cast if isinstance(value, Tensor) else functools.partial(cast_each, cast)
        for place, value in by_place(call).items()
        if (places is None or place in places)
        and any(each.is_floating_point() and each.dtype is not dtype for each in tensors_in(value))
    }


def cast_each(cast: Function, value: Any) -> Any:
    """Cast the real or complex floats in a tensor, or in a list of tensors."""
    if type(value) in (list, tuple):
        return type(value)(cast_each(cast, item) for item in value)
    return cast(value) if casting.is_float(value) or casting.is_complex(value) else value


def is_in_place(call: Call) -> bool:
    name = call.function.__name__
    return name.endswith("_") and not name.endswith("__")


def first_of(call: Call) -> Any:
    return call.args[0] if call.args else call.kwargs.get("input")
