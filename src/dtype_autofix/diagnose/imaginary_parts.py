"""Finds the cast that makes a complex weight real. torch's one warning names a file of its own."""

from __future__ import annotations

import torch
from torch import Tensor

from dtype_autofix.core.events import dtype_name
from dtype_autofix.core.tensors import base_of
from dtype_autofix.diagnose import findings, operators, places
from dtype_autofix.diagnose.operators import Step

_BY_HAND = (
    "keep complex weights out of the cast: give model.to() only the device, or store the weight as "
    "torch.view_as_real(weight), and use torch.view_as_complex in forward."
)


def look(step: Step, output: Tensor) -> None:
    if step.operator.name not in operators.CASTS or not step.inputs or not step.inputs[-1].is_complex():
        return
    if not output.is_floating_point() or places.in_backward():
        return
    source, member = step.inputs[-1], places.member_being_cast()
    is_a_weight = member or any(isinstance(base_of(each), torch.nn.Parameter) for each in step.inputs)
    if is_a_weight and torch.view_as_real(source.conj() if source.is_conj() else source)[..., 1].any():
        message = f"a cast to {dtype_name(output.dtype)} dropped the imaginary part of {member or 'a complex weight'}."
        finding = findings.Finding("imaginary_part_dropped", step.operator.name, source.dtype, message, _BY_HAND)
        findings.tell(finding, places.here())
