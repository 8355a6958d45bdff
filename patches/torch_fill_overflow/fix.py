"""Replaces a hugely negative fill value with the minimum of the tensor's dtype."""

from __future__ import annotations

import functools
import math
import numbers
from types import ModuleType
from typing import Any

import torch

from dtype_autofix.authoring import Call, Change, Decline, Plan, Repair, casting, on_refusal, spellings, values

# The fill value comes last.
_FILLS = {
    **spellings(torch, "masked_fill", "input mask value"),
    **spellings(torch, "index_fill scatter", "input dim index value"),
    **spellings(torch, "fill fill_diagonal", "input value"),
    **spellings(torch, "threshold", "input threshold value"),
    **spellings(torch, "clamp clip clamp_min", "input min"),
    "Tensor.__setitem__": "input indices value",
    "Tensor.new_full": "input size fill_value",
    "_C._nn.pad": "input pad mode value",
    "full_like": "input fill_value",
    "full": "size fill_value",
}
_CHOICES = {"where": "condition input other", "Tensor.where": "input condition other"}
_HUGE = 1e9
_SENTINEL = (
    "the value is no power of ten and not beyond -1e9, so it may be a marker such as -99999, which the program would "
    "never find again."
)


def changes(module: ModuleType) -> list[Change]:
    return [
        on_refusal(torch, _FILLS, _saturate_fill),
        on_refusal(torch, _CHOICES, _saturate_branch),
    ]


def _saturate_fill(call: Call) -> Plan | None:
    tensor = call.get("input")
    if tensor is not None and not casting.is_castable(tensor):
        return None
    dtype = call.get("dtype") or (torch.get_default_dtype() if tensor is None else tensor.dtype)
    return _saturate(call, call.names[-1], dtype)


def _saturate_branch(call: Call) -> Plan | None:
    for tensor, scalar in ("input", "other"), ("other", "input"):
        if casting.is_float(call.get(tensor)) and (plan := _saturate(call, scalar, call.get(tensor).dtype)):
            return plan
    return None


def _saturate(call: Call, name: str, dtype: Any) -> Plan | None:
    value: Any = call.get(name)
    if casting.is_plain(value) and value.dim() == 0 and not value.requires_grad:
        value = values.read(value)
    if dtype not in casting.HALVES or not isinstance(value, numbers.Real) or not math.isfinite(value):
        return None
    limits, value = torch.finfo(dtype), float(value)
    if value > limits.max:
        raise Decline(
            "the value is positive, so it may be a quantity and not a way to hide a score.",
            "keep the tensor in float32, or write torch.finfo(dtype).max if it stands for infinity.",
        )
    if value >= limits.min:
        return None
    if value > -_HUGE and not math.log10(-value).is_integer():
        raise Decline(
            _SENTINEL, "choose a marker that the dtype holds, such as NaN, or torch.finfo(dtype).min to hide."
        )
    # Not -inf, which makes NaN of a row that is all padding.
    by_hand = f"write torch.finfo({dtype}).min as the fill value."
    repair = Repair("a fill value below the range, now the minimum", "float", dtype, True, by_hand=by_hand)
    repair = repair._replace(cast="{torch}.finfo({dtype}).min", is_a_mismatch=False)
    if not isinstance(call.get(name), numbers.Real):
        return Plan([repair], call=call.replace({name: limits.min}))
    return Plan([repair], replayed_casts={name: functools.partial(_minimum_for, limits.min)})


def _minimum_for(minimum: float, value: float) -> float:
    if not -math.inf < value < minimum:  # A replay may be given another value.
        raise Decline("the value fits.")
    return minimum
