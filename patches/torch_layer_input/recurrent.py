"""Recurrent layers and their cells, whose states are cast along with their input."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from dtype_autofix.authoring import (
    Call,
    Change,
    Plan,
    before,
    casting,
    has_release,
    narrowing,
    on_refusal,
    operands,
    tensors_in,
)

_RECURRENT = {kind + suffix: "" for kind in ("lstm", "gru", "rnn_tanh", "rnn_relu") for suffix in ("", "_cell")}


def changes() -> list[Change]:
    return [
        on_refusal(torch.nn.RNNBase, "check_input", _pass_the_check),
        on_refusal(torch, _RECURRENT, _cast_input_and_state),
        # oneDNN's LSTM does not compare dtypes, and relies on the check that has just been passed.
        before(torch, {"lstm": ""}, _cast_unchecked_input, when=_is_mixed_on_the_cpu),
    ]


def _pass_the_check(call: Call) -> Plan | None:
    """The check cannot hand on a cast input, so that is left to the builtin, which comes next."""
    input, weight = call.get("input"), call.get("self")._flat_weights[0]
    if not (casting.is_float(input) and casting.is_float(weight)) or input.dtype is weight.dtype:
        return None
    return Plan(call=call.replace(input=narrowing.to(weight.dtype, call)(input)))


def _place_of_the_weights(args: tuple[Any, ...]) -> int:
    """A packed sequence has its batch sizes after its data."""
    return 3 if isinstance(args[1], Tensor) and args[1].dtype is torch.int64 else 2


def _cast_input_and_state(call: Call) -> Plan | None:
    if len(call.args) < 4 or not operands.floats_of(call):
        return None
    place = _place_of_the_weights(call.args)
    dtype, repairs = next(tensors_in(call.args[place])).dtype, []
    for operand, value in ("input", call.args[0]), ("state", call.args[place - 1]):
        found = {each.dtype for each in tensors_in(value) if each.is_floating_point()} - {dtype}
        repairs += [casting.repair_of_layer(operand, each, dtype) for each in found]
    return Plan(repairs, replayed_casts=operands.casts(call, dtype, range(place))) if repairs else None


def _is_mixed_on_the_cpu(*args: Any, **kwargs: Any) -> bool:
    if len(args) < 4 or not isinstance(args[0], Tensor) or not args[0].is_cpu:
        return False
    return any(each.dtype is not args[0].dtype for each in tensors_in(args[_place_of_the_weights(args)]))


def _cast_unchecked_input(call: Call) -> Plan | None:
    """Under autocast the layer makes no such check."""
    plan = None if torch._C._is_any_autocast_enabled() else _cast_input_and_state(call)
    # Before torch 2.1 there is no check, and the error that a program may expect is the builtin's.
    return plan._replace(averts=(RuntimeError,)) if plan and has_release("torch", "<2.1") else plan
