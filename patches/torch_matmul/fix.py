"""Promotes the operands of a matrix product to the wider float, as elementwise operators do."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import torch

from dtype_autofix import notices
from dtype_autofix.tensors import casting, operators
from dtype_autofix.tensors.calls import Call
from dtype_autofix.wrapping import Change

from . import PATCH

_PRODUCTS = ("matmul", "mm", "bmm", "mv", "dot", "inner", "addmm", "baddbmm")


def changes(module: ModuleType) -> Iterator[Change]:
    paths = [*_PRODUCTS, *(f"Tensor.{name}" for name in _PRODUCTS), "Tensor.__matmul__", "einsum", "tensordot"]
    return operators.retrying(_promote, dict.fromkeys(paths, ()))


def _promote(call: Call) -> bool:
    tensors = list(_tensors([*call.args, *call.kwargs.values()]))
    if call.kwargs.get("out") is not None or not all(casting.is_float(tensor) for tensor in tensors):
        return False
    dtypes = {tensor.dtype for tensor in tensors}
    if len(dtypes) < 2:
        return False
    if dtypes == set(casting.HALVES):
        call.refuse(PATCH.id, "float16 meets bfloat16, and neither is the wider.")
        return False
    widest = functools.reduce(torch.promote_types, dtypes)
    narrowest = next(dtype for dtype in casting.FLOATS if dtype in dtypes)
    notices.repairing(PATCH.id, "an operand of a matrix product", narrowest, widest)
    call.args = _promoted(call.args, widest)
    call.kwargs = dict(zip(call.kwargs, _promoted(list(call.kwargs.values()), widest)))
    return True


def _tensors(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, (list, tuple)):  # einsum also takes its operands as one list.
        for item in value:
            yield from _tensors(item)


def _promoted(value: Any, dtype: torch.dtype) -> Any:
    if isinstance(value, (list, tuple)):
        return [_promoted(item, dtype) for item in value]
    return value.to(dtype) if isinstance(value, torch.Tensor) else value
