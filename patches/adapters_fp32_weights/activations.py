"""Ways to get a half-precision activation to a float32 weight without changing any module."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from dtype_autofix import notices
from dtype_autofix.tensors import casting, probing

from . import PATCH

ID = PATCH.id


def is_half(value: Any) -> bool:
    """Under autocast it does not count, because autocast does the casting."""
    return (
        casting.is_plain(value) and value.dtype in casting.HALVES and probing.autocast_dtype(value.device.type) is None
    )


def weights_are_float32(module: nn.Module) -> bool:
    """A float32 norm does not count: it is often kept so on purpose, and takes half-precision input as it is."""
    parts = [part for part in module.modules() if not isinstance(part, nn.LayerNorm)]
    return torch.float32 in [weight.dtype for part in parts for weight in part.parameters(recurse=False)]


def widened(value: Any) -> Any:
    return value.float() if is_half(value) else value


def announce(dtype: torch.dtype) -> None:
    notices.repairing(ID, "the activations that meet float32 adapter weights", dtype, torch.float32)


def twin(module: Any, **attributes: Any) -> Any:
    """A stand-in for one call, which shares everything else with the module. Other threads never see it."""
    result = object.__new__(type(module))
    result.__dict__.update(module.__dict__, **attributes)
    return result


def feeding(layer: Any) -> Any:
    """The layer, behind a cast of its input to its weight's dtype."""
    weight: Any = getattr(layer, "weight", None)
    bias = getattr(layer, "bias", None)
    if not casting.is_float(weight):
        return layer

    def call(x: Tensor) -> Tensor:
        if x.dtype is weight.dtype and (bias is None or bias.dtype is weight.dtype):
            return layer(x)
        announce(x.dtype if x.dtype in casting.HALVES else weight.dtype)
        fed = layer if bias is None or bias.dtype is weight.dtype else twin(layer, bias=bias.to(weight.dtype))
        return fed(x.to(weight.dtype))

    return call
