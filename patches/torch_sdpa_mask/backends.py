"""The mask faults that belong to one of attention's kernels, and so depend on which one torch picks."""

from __future__ import annotations

import math
import weakref
from typing import Any

import torch
from torch import Tensor

from dtype_autofix import notices
from dtype_autofix.tensors import attention, probing, tracing
from dtype_autofix.tensors.calls import Call

from . import PATCH

ID = PATCH.id
_BACKEND_NAMES = {0: "MATH", 1: "FLASH_ATTENTION", 2: "EFFICIENT_ATTENTION", 3: "CUDNN_ATTENTION"}
_FLOAT16_MIN = -65504.0
_last_without_hidden_rows: tuple[Any, int] = (lambda: None, 0)


def chosen(call: Call, dtype: torch.dtype) -> str | None:
    """The kernel that torch will pick for this call, once autocast has made its operands `dtype`."""
    query = call.get("query")
    if query.device.type not in ("cpu", "cuda"):
        return None
    asked = Call(call.names, tuple(call.args), call.kwargs)
    for name in attention.OPERANDS:
        asked.set(name, call.get(name).to(dtype))
    if tracing.is_symbolic(query):  # Ordinary dispatch would ask the meta kernel, which always answers "math".
        key = getattr(torch._C.DispatchKey, query.device.type.upper())
        choice = torch.ops.aten._fused_sdp_choice.default._op_dk(key, *asked.args, **asked.kwargs)
    else:
        choice = torch._fused_sdp_choice(*asked.args, **asked.kwargs)
    return _BACKEND_NAMES.get(choice)


def misreads_float32(call: Call, dtype: torch.dtype) -> bool:
    """Whether a float32 mask fails, or gives wrong numbers, with operands of another dtype."""
    if _rejects_float32(torch.device("cpu")):
        return True
    query, length = call.get("query"), call.get("key").size(-2)
    backend = chosen(call, dtype)
    if dtype is not torch.float64 or backend != "FLASH_ATTENTION":
        return backend in ("EFFICIENT_ATTENTION", "CUDNN_ATTENTION")
    # Only the vectorized part of a row is misread, so short rows are right.
    return bool(_flash_misreads_float32(query.device, min(length, 64) if isinstance(length, int) else 64))


@probing.probe
def _rejects_float32(device: torch.device) -> bool | None:
    # The check is the same on every device. Old releases have no float16 kernels for the CPU.
    operand = torch.ones(1, 1, 2, 8, dtype=torch.bfloat16, device=device)
    attend = torch.ops.aten.scaled_dot_product_attention
    if not probing.runs(attend, operand, operand, operand, operand[..., :2]):
        return None
    return not probing.runs(attend, operand, operand, operand, operand[..., :2].float())


@probing.probe
def _flash_misreads_float32(device: torch.device, length: int) -> bool:
    operand = torch.linspace(-1, 1, length * 8, dtype=torch.float64, device=device).view(1, 1, length, 8)
    mask = torch.linspace(-4, 0, length * length, dtype=torch.float32, device=device).view(length, length)
    attend = torch.ops.aten.scaled_dot_product_attention
    return not torch.allclose(attend(operand, operand, operand, mask), attend(operand, operand, operand, mask.double()))


def mend_hidden_rows(call: Call, dtype: torch.dtype) -> None:
    """cuDNN's backward makes NaN of a row that is hidden with a finite value, if its last tile of keys is half full.

    torch itself writes False as a finite value for cuDNN.
    """
    mask = call.get("attn_mask")
    if not may_meet_half_tile(call.get("key").size(-2)) or chosen(call, dtype) != "CUDNN_ATTENTION":
        return
    if call.get("key").size(-2) % 128 != 64 or not _may_have_hidden_rows(mask):
        return
    notices.repairing(ID, "the mask's rows that attend to nothing", mask.dtype, "-inf")
    if mask.dtype is torch.bool:
        call.set("attn_mask", torch.zeros_like(mask, dtype=dtype).masked_fill(~mask, -math.inf))
    else:
        call.set("attn_mask", with_infinite_rows(mask))


def may_meet_half_tile(length: Any) -> bool:
    # Looking at a symbolic length adds a guard to the graph, so that waits until cuDNN is known to be in use.
    return not isinstance(length, int) or length % 128 == 64


def with_infinite_rows(mask: Tensor) -> Tensor:
    return mask.masked_fill(_hidden_rows(mask), -math.inf)


def _hidden_rows(mask: Tensor) -> Tensor:
    if mask.dtype is torch.bool:
        return ~mask.any(-1, keepdim=True)
    highest = mask.amax(-1, keepdim=True)
    # bfloat16's minimum overflows to -inf inside the kernel, and is safe as it is.
    return (highest <= _FLOAT16_MIN) & (highest.float() > -3e38)


def _may_have_hidden_rows(mask: Tensor) -> bool:
    """The layers of a model share their mask, so this waits for the device once for each forward."""
    global _last_without_hidden_rows
    if tracing.values_are_hidden(mask):
        return True
    last, version = _last_without_hidden_rows
    current = 0 if mask.is_inference() else mask._version
    if last() is mask and version == current:
        return False
    if tracing.read(_hidden_rows(mask).any()):
        return True
    _last_without_hidden_rows = (weakref.ref(mask), current)
    return False
