"""Gives query, key and value the narrowest of their dtypes, which is the one that the model computes in."""

from __future__ import annotations

from types import ModuleType

import torch

from dtype_autofix import notices
from dtype_autofix.tensors import attention, casting
from dtype_autofix.tensors.calls import Call
from dtype_autofix.wrapping import Change

from . import PATCH

ID = PATCH.id


def changes(module: ModuleType) -> list[Change]:
    return attention.intercept("operands", mend_operands)


def mend_operands(call: Call) -> None:
    operands = [call.get(name) for name in attention.OPERANDS]
    seen = [attention.seen_by_kernel(operand.dtype, operand.device.type) for operand in operands]
    if seen[0] is seen[1] and seen[1] is seen[2]:
        return
    if torch.float16 in seen and torch.bfloat16 in seen:
        call.refuse(ID, "float16 meets bfloat16, and neither can hold the other's values.")
        return
    dtype = torch.float16 if torch.float16 in seen else torch.bfloat16 if torch.bfloat16 in seen else torch.float32
    mended = [casting.cast(operand, dtype) for operand in operands]
    if any(operand is None for operand in mended):
        call.refuse(ID, casting.TOO_LARGE)
        return
    widest = torch.float64 if torch.float64 in seen else torch.float32
    notices.repairing(ID, "query, key and value", widest, dtype, True)
    for name, operand in zip(attention.OPERANDS, mended):
        call.set(name, operand)
