"""Runs an operator again on other operands, in a way that the program cannot notice."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from dtype_autofix.core.tensors import tensors_in
from dtype_autofix.diagnose.precision import attention, twins
from dtype_autofix.diagnose.precision.operands import Operands
from dtype_autofix.intercept.guard import is_out_of_memory

_WORK_SPACE = ("workspace", "reserve", "reserveSpace")
"""A forward leaves these for its backward, in a layout that depends on the dtype."""
_OVERRIDES = {"half_to_float": False, "non_blocking": False}


def is_possible(operands: Operands) -> bool:
    """An operator from outside torch may have effects of its own."""
    operator, arguments = operands.operator, operands.by_name
    if not operator.is_atens or any(each.numel() for each in tensors_in(list(map(arguments.get, _WORK_SPACE)))):
        return False
    if "attention" in operator.name:
        return not arguments.get("dropout_p")
    return not operator.is_random or operator.name == "native_dropout"


def listed(result: Any) -> Sequence[Any]:
    return result if isinstance(result, (list, tuple)) else [result]


def run(operands: Operands, result: Any, shadow_of: Callable[[Tensor], Tensor]) -> Sequence[Any] | None:
    """The shadows of the results, or None if the operator has no float32 kernel."""
    operator = operands.operator
    args = [_widened(name, value, shadow_of) for name, value in zip(operator.parameters, operands.args)]
    kwargs = {name: _widened(name, value, shadow_of) for name, value in operands.kwargs.items()}
    if "dtype" in operator.parameters[len(args) :] and getattr(result, "dtype", None) in twins.WIDER:
        kwargs["dtype"] = twins.WIDER[result.dtype]  # The default dtype may be a half.
    if operator.name == "native_dropout":  # It returns the program's own mask.
        input, p, is_training = args
        return [input * result[1] / (1 - p if p < 1 and is_training is not False else 1)]
    if operator.name.startswith("scaled_dot_product") and args[0].is_cuda:
        return attention.written_out(operator.name, operator.by_name(args, kwargs))
    try:
        return listed(operator.function(*args, **kwargs))
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise
        return None


def _widened(name: str, value: Any, shadow_of: Callable[[Tensor], Tensor]) -> Any:
    if isinstance(value, Tensor):
        return shadow_of(value)
    if type(value) in (list, tuple):
        return [_widened(name, each, shadow_of) for each in value]
    return twins.WIDER.get(value, value) if isinstance(value, torch.dtype) else _OVERRIDES.get(name, value)
