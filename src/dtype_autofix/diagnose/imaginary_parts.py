"""Finds the cast that makes a complex weight real. torch's one warning names a file of its own."""

from __future__ import annotations

import gc

import torch
from torch import Tensor

from dtype_autofix.core.events import dtype_name
from dtype_autofix.core.tensors import base_of
from dtype_autofix.diagnose import findings, operators, places, tags
from dtype_autofix.diagnose.operators import Step

_FOR_A_CAST = (
    "keep complex weights out of the cast: give .to() only the device, or store the weight as "
    "torch.view_as_real(weight), and use torch.view_as_complex(weight.float()) in forward."
)
_FOR_A_COPY = "make the weight complex before this line copies into it, with dtype=torch.complex64."


def look(step: Step, output: Tensor) -> None:
    if step.operator.name not in operators.CASTS or not step.inputs or not (source := step.inputs[-1]).is_complex():
        return
    if not output.is_floating_point() or places.in_backward():
        return
    if not torch.view_as_real(source.conj() if source.is_conj() else source)[..., 1].any():
        return
    place = places.here()
    if findings.is_new(f"a complex cast at {place} of {source.shape}") and (name := _name_of_a_weight(step.inputs)):
        message = f"a cast to {dtype_name(output.dtype)} dropped the imaginary part of {name}."
        by_hand = _FOR_A_COPY if step.operator.is_in_place else _FOR_A_CAST
        findings.tell(findings.Finding("imaginary_part_dropped", "a cast", source.dtype, message, by_hand), place)


def _name_of_a_weight(tensors: list[Tensor]) -> str:
    """A buffer, `.data` and an entry of a state dict look like any tensor, so all layers are searched. That is slow."""
    addresses = set(map(tags.address_of, tensors))
    for layer in (each for each in gc.get_objects() if issubclass(type(each), torch.nn.Module)):
        for name, member in (
            item for kind in ("_parameters", "_buffers") for item in vars(layer).get(kind, {}).items()
        ):
            if operators.is_plain(member) and tags.address_of(member) in addresses:
                return f"{type(layer).__name__}.{name}"
    return "a weight" if any(isinstance(base_of(each), torch.nn.Parameter) for each in tensors) else ""
