"""Recurrent layers and their cells, whose states are cast along with their input."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from dtype_autofix.intercept.calls import Call, Plan, tensors_in
from dtype_autofix.numerics import casting, operands


def pass_the_check(call: Call) -> Plan | None:
    """The check cannot hand on a cast input, so that is left to the builtin, which comes next."""
    input, weight = call.get("input"), call.get("self")._flat_weights[0]
    if not (casting.is_float(input) and casting.is_float(weight)) or input.dtype is weight.dtype:
        return None
    return Plan(mend={"input": casting.to(weight.dtype)})


def _place_of_the_weights(args: tuple[Any, ...]) -> int:
    """A packed sequence has its batch sizes after its data."""
    return 3 if isinstance(args[1], Tensor) and args[1].dtype is torch.int64 else 2


def cast_input_and_state(call: Call) -> Plan | None:
    if len(call.args) < 4 or not operands.floats_of(call):
        return None
    place = _place_of_the_weights(call.args)
    dtype, repairs = next(tensors_in(call.args[place])).dtype, []
    for subject, value in ("a layer's input", call.args[0]), ("a layer's state", call.args[place - 1]):
        found = {each.dtype for each in tensors_in(value) if each.is_floating_point()} - {dtype}
        repairs += [casting.repair_of(subject, each, dtype) for each in found]
    return Plan(repairs, mend=operands.casts(call, dtype, range(place))) if repairs else None


def cast_unchecked_input(call: Call) -> Plan | None:
    """Under autocast the layer makes no such check."""
    return None if torch._C._is_any_autocast_enabled() else cast_input_and_state(call)
