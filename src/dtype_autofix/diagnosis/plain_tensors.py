"""Finds and tests the tensors whose values a check can read."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from dtype_autofix.context import tracers
from dtype_autofix.source import lookups

PLAIN_TYPES = (Tensor, torch.nn.Parameter)
HIGHEST_MASK, LOWEST_SCORE = -9000.0, -900.0
"""The mildest mask in common use is -10,000."""
_DEEPEST = 4


def is_plain(value: Any) -> bool:
    """Whether a value is a dense tensor with values, and of no subclass that could run code of its own."""
    if type(value) not in PLAIN_TYPES or torch._C._functorch.is_functorch_wrapped_tensor(value):
        return False
    return value.layout is torch.strided and not (
        value.is_nested or value.is_quantized or tracers.values_are_hidden(value)
    )


def is_whole(tensor: Tensor) -> bool:
    """Whether a tensor has as many elements as its storage."""
    return tensor.numel() * tensor.element_size() == tensor.untyped_storage().nbytes()


def storage_of(tensor: Tensor) -> Tensor:
    """A flat view of all of a tensor's storage."""
    return tensor.as_strided((tensor.untyped_storage().nbytes() // tensor.element_size(),), (1,), 0)


def named_tensors_in(
    value: Any, most_items: int | None = None, name: str = "", depth: int = 0
) -> Iterator[tuple[str, Tensor]]:
    """The plain tensors in a batch or a model's output, each with the name of its outermost field."""
    if is_plain(value):
        yield name, value
    elif depth < _DEEPEST:
        for key, item in _items_of(value)[:most_items]:
            yield from named_tensors_in(item, most_items, name or (key if isinstance(key, str) else ""), depth + 1)


def _items_of(value: Any) -> list[tuple[Any, Any]]:
    if isinstance(value, Mapping):  # Another kind of mapping may compute its items.
        return list((lookups.items_of(value) or {}).items())
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [(field.name, getattr(value, field.name, None)) for field in dataclasses.fields(value)]
    return list(zip(getattr(value, "_fields", range(len(value))), value)) if isinstance(value, (list, tuple)) else []
