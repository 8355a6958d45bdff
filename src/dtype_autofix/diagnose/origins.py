"""Remembers where each tensor's dtype was first made, and tells that for an operand that turns out to be wrong."""

from __future__ import annotations

import re
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dtype_autofix.core import events
from dtype_autofix.core.tensors import tensors_in
from dtype_autofix.diagnose import findings, operators, places, tags
from dtype_autofix.source import stack


class Origin(NamedTuple):
    dtype: torch.dtype
    place: places.Place
    how: str
    earlier: Any = None
    """The origin of the tensor that was cast to make this one."""


_HOW = {"lift_fresh": "from NumPy or from Python's numbers", "to_copy": "by a cast", "set": "by loading it"}
_NAMES_IN_ERRORS = {
    torch.float64: "double|float64",
    torch.float32: "(?<!b)float(?!16|64)",
    torch.float16: "half|(?<!b)float16",
    torch.bfloat16: "bfloat16",
}
table = tags.Table()
_last_refusal: tuple[str, list[Origin]] = ("", [])


def of(tensor: Tensor) -> Origin | None:
    origin = table.get(tensor) if operators.is_readable(tensor) else None
    return origin if origin and origin.dtype is tensor.dtype else None


def look(step: operators.Step, output: Tensor) -> None:
    """A result takes the origin of an operand of its own dtype. An activation counts for more than a weight."""
    name, dtype, inherited = step.operator.name, output.dtype, None
    if step.operator.is_in_place and name != "set":
        return
    for tensor in step.inputs if name not in ("lift_fresh", "set") else ():
        if tensor.dtype is dtype and (origin := table.get(tensor)) and origin.dtype is dtype:
            inherited = origin
            if tensor.dim() and not isinstance(tensor, torch.nn.Parameter):
                break
    table.set(output, inherited or _new_origin(step, dtype))


def _new_origin(step: operators.Step, dtype: torch.dtype) -> Origin:
    name, place = step.operator.name, places.here()
    source: Any = table.get(step.inputs[0]) if name == "to_copy" else None
    # A library that computes in float32 and casts back has not made a dtype.
    is_a_round_trip = source and source.earlier and source.earlier.dtype is dtype
    if is_a_round_trip and source.place.caller is place.caller is places.LIBRARY:
        return source.earlier
    return Origin(dtype, place, _HOW.get(name) or f"by {name}", source and source._replace(earlier=None))


def tell_for_repair(fault: events.Fault, operand: Tensor) -> None:
    assert isinstance(fault.what, events.Repair)
    by_hand = f"make it {events.dtype_name(fault.what.used)} here."
    if operand.dtype is not fault.what.found or not isinstance(fault.what.used, torch.dtype):
        by_hand = fault.by_hand
    consequence = f"{fault.patch} repaired it as {fault.subject} at {fault.site}."
    _tell(of(operand), consequence, by_hand)


def keep_refusal(error: Exception, args: Any) -> None:
    """An error's frames do not always lead to its operands. Only their origins are kept, so they can be freed."""
    global _last_refusal
    _last_refusal = str(error), _of_activations(list(tensors_in(args)))


def _of_activations(tensors: list[Tensor]) -> list[Origin]:
    return [origin for each in tensors if not isinstance(each, torch.nn.Parameter) and (origin := of(each))]


def tell_for_error(error: BaseException, operands: dict[str, Tensor]) -> None:
    message, origins = _last_refusal
    origins = _of_activations(list(operands.values())) or (origins if message == str(error) else [])
    named = [each for each in origins if re.search(_NAMES_IN_ERRORS.get(each.dtype, "."), str(error), re.IGNORECASE)]
    trace: Any = error.__traceback__
    while trace.tb_next:
        trace = trace.tb_next
    consequence = f"It led to the error at {stack.users_site(trace.tb_frame)}."
    for origin in {origin.dtype: origin for origin in named or origins}.values():
        _tell(
            origin,
            consequence,
            "if that is not the dtype that you meant, give the right one here with dtype= or .to().",
        )


def _tell(origin: Origin | None, consequence: str, by_hand: str) -> None:
    if origin:
        message = f"{events.dtype_name(origin.dtype)} was first made here, {origin.how}. {consequence}"
        findings.tell(findings.Finding("dtype_origin", origin.how, origin.dtype, message, by_hand), origin.place)
