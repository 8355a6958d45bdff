"""Promotes the operands of a matrix product to the wider float, as elementwise operators do."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import torch

from dtype_autofix.core.engine import Change
from dtype_autofix.core.events import Repair
from dtype_autofix.intercept.calls import Call, Decline, Plan
from dtype_autofix.intercept.rules import on_refusal
from dtype_autofix.numerics import casting

_PRODUCTS = ("matmul", "mm", "bmm", "mv", "dot", "inner", "addmm", "baddbmm")


def changes(module: ModuleType) -> list[Change]:
    paths = [*_PRODUCTS, *(f"Tensor.{name}" for name in _PRODUCTS), "Tensor.__matmul__", "_VF.einsum", "_VF.tensordot"]
    return [*on_refusal(torch, dict.fromkeys(paths, ""), _promote)]


def _promote(call: Call) -> Plan | None:
    tensors = list(_tensors([*call.args, *call.kwargs.values()]))
    if call.kwargs.get("out") is not None or not all(casting.is_float(tensor) for tensor in tensors):
        return None
    dtypes = {tensor.dtype for tensor in tensors}
    if len(dtypes) < 2:
        return None
    if dtypes == set(casting.HALVES):
        raise Decline("float16 meets bfloat16, and neither is the wider.")
    widest = functools.reduce(torch.promote_types, dtypes)
    narrowest = next(dtype for dtype in casting.FLOATS if dtype in dtypes)
    kwargs = {name: _promoted(value, widest) for name, value in call.kwargs.items()}
    mended = call._replace(args=tuple(_promoted(call.args, widest)), kwargs=kwargs)
    return Plan([Repair("an operand of a matrix product", narrowest, widest)], call=mended)


def _tensors(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, (list, tuple)):  # einsum takes its operands as one list.
        for item in value:
            yield from _tensors(item)


def _promoted(value: Any, dtype: torch.dtype) -> Any:
    if isinstance(value, (list, tuple)):
        return [_promoted(item, dtype) for item in value]
    return value.to(dtype) if isinstance(value, torch.Tensor) else value
