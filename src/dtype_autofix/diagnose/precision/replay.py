"""Runs an operator again on other operands, in a way that the program cannot notice."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from dtype_autofix.diagnose.operators import Operator
from dtype_autofix.diagnose.precision import attention, twins
from dtype_autofix.intercept.guard import is_out_of_memory

_WORK_SPACE = ("workspace", "reserve", "reserveSpace")
"""A forward leaves these for its backward, in a layout that depends on the dtype."""
_OVERRIDES = {"half_to_float": False, "non_blocking": False}


def is_possible(operator: Operator, arguments: dict[str, Any]) -> bool:
    """An operator from outside torch may have effects of its own."""
    if not operator.is_atens or any(
        isinstance(each := arguments.get(name), Tensor) and each.numel() for name in _WORK_SPACE
    ):
        return False
    is_attention_without_dropout = "attention" in operator.name and not arguments.get("dropout_p")
    return not operator.is_random or is_attention_without_dropout or operator.name == "native_dropout"


def run(operator: Operator, args: Any, kwargs: Any, result: Any, shadow_of: Callable[[Tensor], Tensor]) -> Any:
    """The shadows of the results. NotImplemented if the operator has no float32 kernel."""

    def widened(name: str, value: Any) -> Any:
        if isinstance(value, Tensor):
            return shadow_of(value)
        if type(value) in (list, tuple):
            return [widened(name, each) for each in value]
        return twins.WIDER.get(value, value) if isinstance(value, torch.dtype) else _OVERRIDES.get(name, value)

    args = list(map(widened, operator.parameters, args))
    kwargs = {name: widened(name, value) for name, value in kwargs.items()}
    if "dtype" in operator.parameters[len(args) :] and getattr(result, "dtype", None) in twins.WIDER:
        kwargs["dtype"] = twins.WIDER[result.dtype]  # The default dtype may be a half.
    if operator.name == "native_dropout":
        input, p, is_training = args
        return (input * result[1] * (1 / (1 - p) if p < 1 and is_training is not False else 1),)
    if operator.name.startswith("scaled_dot_product") and not args[0].is_cpu:
        written_out = attention.backward if "backward" in operator.name else attention.forward
        return written_out(operator.by_name(args, kwargs))
    try:
        return operator.function(*args, **kwargs)
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise
        return NotImplemented
