"""Recognizes torch's objects without importing torch, which not every patched program uses."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import Any


def is_tensor(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def is_layer(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch.nn"), "Module", ()))


def tensors_in(value: Any) -> Iterator[Any]:
    if is_tensor(value):
        yield value
    elif type(value) in (list, tuple):
        for item in value:
            yield from tensors_in(item)


def base_of(tensor: Any) -> Any:
    return tensor if tensor._base is None else tensor._base
