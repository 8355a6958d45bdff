"""Tells which of the user's arguments an odd operand came in as."""

from __future__ import annotations

from typing import Any

from dtype_autofix.core.tensors import base_of, is_tensor
from dtype_autofix.edits.arguments import Argument
from dtype_autofix.edits.casts import Cast

_NOT_ACTIVATIONS = ("mask", "label", "target", "weight")


def at_the_operator(cast: Cast, arguments: list[Argument], layer: Any) -> list[Argument]:
    """Find the operand in a call of the refused operator itself, or of torch's function or layer for it."""
    same = [each for each in arguments if each.value is cast.old]
    if not is_tensor(cast.old):
        return same[-1:]
    alike = _of_its_dtype(cast, arguments)
    if "mask" in cast.name:  # A layer adds its masks up.
        return [each for each in alike if "mask" in each.name or each.value is cast.old]
    is_an_input = cast.repair.layer_operand and cast.name != "bias"
    if layer is not None and is_an_input:  # Its other inputs are refused next.
        return [each for each in alike if "mask" not in each.name]
    views = [each for each in alike if base_of(each.value) is base_of(cast.old)]
    return same or views or [each for each in alike if each.name == cast.name]


def on_the_way_to_numpy(cast: Cast, arguments: list[Argument], layer: Any) -> list[Argument]:
    """Find every argument of its dtype: a function that makes an array of one will do so with the others."""
    return _of_its_dtype(cast, arguments) if at_the_operator(cast, arguments, layer) else []


def in_a_library(cast: Cast, arguments: list[Argument], model: Any) -> list[Argument]:
    """Find the operand in a call that has been through more code on its way to the operator."""
    if not (is_tensor(cast.old) and cast.repair.is_a_mismatch):
        return []
    return [each for each in _of_its_dtype(cast, arguments) if _came_in_as(cast, each, model)]


def _of_its_dtype(cast: Cast, arguments: list[Argument]) -> list[Argument]:
    return [each for each in arguments if is_tensor(each.value) and each.value.dtype is cast.old.dtype]


def _came_in_as(cast: Cast, argument: Argument, model: Any) -> bool:
    name, tensor = argument.name, argument.value
    is_the_operand = base_of(tensor) is base_of(cast.old)
    if cast.name == "target" or "mask" in cast.name:  # Models shift their labels and reshape their masks.
        return is_the_operand or ("label" in name if cast.name == "target" else "mask" in name)
    if not tensor.is_floating_point():
        return is_the_operand or name.endswith(("ids", "labels"))
    # A small argument, such as a timestep, may be one whose precision counts.
    is_large = tensor.numel() == cast.old.numel() or tensor.dim() > 2
    is_an_activation = is_large and model is not None and not any(word in name for word in _NOT_ACTIVATIONS)
    # If the model has weights of this dtype, its other layers need the argument as it is.
    return (is_the_operand or is_an_activation) and not (model is not None and has_weights_in(model, tensor.dtype))


def has_weights_in(layer: Any, dtype: Any) -> bool:
    return any(weight.dtype is dtype and weight.dim() > 1 for weight in layer.parameters())
