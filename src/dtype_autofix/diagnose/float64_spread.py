"""Finds float64 that promotion has spread into a large activation of a narrower model."""

from __future__ import annotations

import torch
from torch import Tensor

from dtype_autofix.core.events import dtype_name
from dtype_autofix.core.tensors import base_of
from dtype_autofix.diagnose import findings, origins, places, tags
from dtype_autofix.diagnose.operators import Step

LARGE = 2**16
_NARROW = (torch.float32, torch.bfloat16, torch.float16, torch.complex64)
_WIDE = (torch.float64, torch.complex128)
_ACTIVATION = "computed from the weights of a narrower model"
_TOTALS = ("by zeros", "by zeros_like", "by new_zeros")
_table = tags.Table()
"""For a float64 activation that promotion has made, it has the origin of the float64 and the dtype that it replaced."""


def look(step: Step, output: Tensor) -> None:
    if step.operator.is_in_place or output.dtype not in (*_NARROW, *_WIDE):
        return
    activations = [each for each in step.inputs if _is_an_activation(each)]
    spread = _spread_into(output, step, activations) if activations and output.dtype in _WIDE else None
    _table.set(output, spread or (_ACTIVATION if activations else None))
    if spread and output.numel() >= LARGE:
        _tell(*spread, step, output)


def _is_an_activation(tensor: Tensor) -> bool:
    if _table.get(tensor):
        return True
    return tensor.dtype in _NARROW and (tensor.requires_grad or isinstance(base_of(tensor), torch.nn.Parameter))


def _spread_into(output: Tensor, step: Step, activations: list[Tensor]) -> tuple[origins.Origin, torch.dtype] | None:
    if places.in_backward():
        return None
    if wide := [_table.get(each) for each in activations if each.dtype in _WIDE]:
        return None if _ACTIVATION in wide else wide[0]  # The user has cast an activation.
    for tensor in step.inputs:
        if tensor.dtype in _WIDE and "dtype" not in step.kwargs:
            origin = origins.of(tensor) or origins.Origin(torch.float64, places.here(), "before this line")
            # A total, or a cast of as many values as the result has, is meant to be float64.
            is_meant = origin.how in _TOTALS or (origin.how == "by a cast" and tensor.numel() == output.numel())
            return None if is_meant else (origin, activations[0].real.dtype)
    return None


def _tell(origin: origins.Origin, narrow: torch.dtype, step: Step, output: Tensor) -> None:
    message = (
        f"float64 was made here, {origin.how}. Promotion spread it into a large activation of a {dtype_name(narrow)} "
        f"model at {places.here().describe()}, which costs time and memory."
    )
    by_hand = f"cast it here with .to(torch.{dtype_name(narrow)})."
    sizes = f"That has {output.numel():,} values."
    finding = findings.Finding("float64_spread", step.operator.name, torch.float64, message, by_hand, sizes)
    findings.tell(finding, origin.place)
