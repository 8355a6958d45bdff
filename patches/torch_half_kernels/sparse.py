"""Computes in float32 the sparse products that have no half-precision kernel."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from dtype_autofix.authoring import Call, Function, Plan, Repair, autocast, casting, operands, tensors_in

_OUTSIDE_AUTOCAST = (
    "make the product under `with torch.autocast({!r}, enabled=False):`, with both operands cast by .float(). "
    "Under autocast, the cast alone is undone."
)


def widen(call: Call) -> Plan | None:
    tensors = list(tensors_in(list(operands.by_place(call).values())))
    if not any(map(_is_sparse, tensors)) or call.kwargs.get("out") is not None or operands.is_in_place(call):
        return None
    if not all((_is_sparse(each) or casting.is_plain(each)) and each.dtype in casting.FLOATS for each in tensors):
        return None
    device, seen = tensors[0].device.type, set(map(casting.after_autocast, tensors))
    if len(halves := seen - {torch.float32}) != 1 or (half := halves.pop()) not in casting.HALVES:
        return None
    is_lowered = autocast.dtype_on(device) is not None
    if len(seen) > 1 and call.function.__name__ == "linear":  # There the weight decides, and not the wider operand.
        return None
    repair = Repair("the operands of a sparse product, which has no kernel for them", half, torch.float32)
    repair = repair._replace(cast="{}.float()", is_a_mismatch=False)
    widened = call.replace({place: each.float() for place, each in operands.by_place(call).items() if _is_half(each)})
    if is_lowered:
        outside = widened._replace(function=functools.partial(_without_autocast, device, call.function))
        return Plan([repair._replace(by_hand=_OUTSIDE_AUTOCAST.format(device))], call=outside)
    if len(seen) > 1:
        return Plan([repair], call=widened)
    repair = repair._replace(then=f"Then cast the result back with .to({half}).", result_cast="{}.to({dtype})")
    return Plan([repair], call=widened, finish=lambda result: result.to(half))


def _is_sparse(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, torch.nn.Parameter) and "sparse" in str(tensor.layout)


def _is_half(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dtype in casting.HALVES


def _without_autocast(device: str, function: Function, /, *args: Any, **kwargs: Any) -> Any:
    with torch.autocast(device, enabled=False):
        return function(*args, **kwargs)
