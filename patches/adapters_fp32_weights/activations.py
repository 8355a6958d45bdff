"""Ways to get a half-precision activation to a float32 weight without changing any module."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from dtype_autofix.authoring import autocast, casting


def is_half(value: Any) -> bool:
    """Under autocast it does not count, because autocast does the casting."""
    return casting.is_plain(value) and value.dtype in casting.HALVES and autocast.dtype_on(value.device.type) is None


def weights_are_float32(module: nn.Module) -> bool:
    """A float32 norm does not count: it is often kept so on purpose, and takes half-precision input as it is."""
    parts = [part for part in module.modules() if not isinstance(part, nn.LayerNorm)]
    return torch.float32 in [weight.dtype for part in parts for weight in part.parameters(recurse=False)]


def widened(value: Any) -> Any:
    return value.float() if is_half(value) else value


def copy_with(module: Any, **attributes: Any) -> Any:
    """A shallow copy of the module for one call, so that the model and other threads see no change."""
    result = object.__new__(type(module))
    result.__dict__.update(module.__dict__, **attributes)
    return result


def casting_its_input(layer: Any) -> Any:
    """The layer, behind a cast of its input to its weight's dtype."""
    weight: Any = getattr(layer, "weight", None)
    bias = getattr(layer, "bias", None)
    if not casting.is_plain(weight) or weight.dtype not in casting.FLOATS:
        return layer

    if bias is not None and bias.dtype is not weight.dtype:
        layer = copy_with(layer, bias=bias.to(weight.dtype))
    return lambda x: layer(x.to(weight.dtype))
