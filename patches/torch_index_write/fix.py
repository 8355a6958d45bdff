"""Casts the source of an indexed write to the destination's dtype, as a write to a slice does."""

from __future__ import annotations

from collections.abc import Iterator
from types import ModuleType

import torch

from dtype_autofix import notices
from dtype_autofix.tensors import casting, operators
from dtype_autofix.tensors.calls import Call
from dtype_autofix.wrapping import Change

from . import PATCH

# The destination comes first and the source last.
_WRITES = {
    "index_put": ("input", "indices", "values"),
    "masked_scatter": ("input", "mask", "source"),
    "index_add": ("input", "dim", "index", "source"),
    "index_copy": ("input", "dim", "index", "source"),
    "scatter": ("input", "dim", "index", "src"),
    "scatter_add": ("input", "dim", "index", "src"),
    "scatter_reduce": ("input", "dim", "index", "src"),
}


def changes(module: ModuleType) -> Iterator[Change]:
    signatures = {
        path: names for name, names in _WRITES.items() for path in (name, f"Tensor.{name}", f"Tensor.{name}_")
    }
    return operators.retrying(_cast_source, {**signatures, "Tensor.__setitem__": ("input", "indices", "values")})


def _cast_source(call: Call) -> bool:
    destination, source = call.get("input"), call.get(call.names[-1])
    if not casting.is_plain(destination) or not casting.is_float(source) or source.dtype is destination.dtype:
        return False
    if destination.dtype not in casting.FLOATS:
        if destination.dtype in (*casting.INTEGERS, torch.bool):
            call.refuse(PATCH.id, "an integer tensor would drop the fractions that are written into it.")
        return False
    mended = casting.cast(source, destination.dtype)
    if mended is None:
        call.refuse(PATCH.id, casting.TOO_LARGE)
        return False
    lossy = casting.loses_precision(source.dtype, destination.dtype)
    notices.repairing(PATCH.id, "the source of an indexed write", source.dtype, destination.dtype, lossy)
    call.set(call.names[-1], mended)
    return True
