"""Recognizes torch's objects without importing torch, which not every patched program uses."""

from __future__ import annotations

import math
import sys
from collections.abc import Iterator, Sequence
from typing import Any

_SMALLEST_PIECE, _MOST_PIECES = 2**16, 8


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


def in_pieces(tensors: Sequence[Any], size: int = 0, dim: int | None = None) -> Iterator[Sequence[Any]]:
    """Yield matching views of tensors that have one shape, so that work on each takes little memory.

    A piece has about `size` elements, or by default an eighth of them. The tensors are cut along their longest
    dimension, unless another is given.
    """
    first = tensors[0]
    count = math.ceil(first.numel() / max(size or first.numel() / _MOST_PIECES, _SMALLEST_PIECE))
    if count <= 1:
        return iter([tensors])
    dim = max(range(first.dim()), key=first.size) if dim is None else dim
    return zip(*(each.chunk(count, dim) for each in tensors))
