"""Gives scaled_dot_product_attention a mask in a dtype that its kernel reads correctly."""

from __future__ import annotations

import math
from types import ModuleType

import torch
from torch import Tensor

from dtype_autofix import notices
from dtype_autofix.tensors import attention, casting, tracing
from dtype_autofix.tensors.calls import Call
from dtype_autofix.wrapping import Change

from . import PATCH, backends

ID = PATCH.id
_DOUBTFUL = "attn_mask dtype is integer, and its values are neither 0 and 1 (1 attends) nor additive (0 and below)."
_HAS_SAFE_SOFTMAX = tracing.RELEASE >= (2, 5)


def changes(module: ModuleType) -> list[Change]:
    return attention.intercept("mask", mend_mask)


def mend_mask(call: Call) -> None:
    mask, query = call.get("attn_mask"), call.get("query")
    if mask is None:
        return
    device_type = query.device.type
    dtype = attention.seen_by_kernel(query.dtype, device_type)
    for name in attention.OPERANDS:
        if attention.seen_by_kernel(call.get(name).dtype, device_type) is not dtype:
            return
    seen = attention.seen_by_kernel(mask.dtype, device_type)
    if seen in casting.INTEGERS:
        _mend_integers(call, mask, dtype)
    elif seen is torch.bool or seen is dtype:
        if query.requires_grad and torch.is_grad_enabled() and mask.dtype is seen:
            backends.mend_hidden_rows(call, dtype)
    elif seen in casting.FLOATS and (seen is not torch.float32 or backends.misreads_float32(call, dtype)):
        _mend_floats(call, mask, dtype)


def _mend_integers(call: Call, mask: Tensor, dtype: torch.dtype) -> None:
    if mask.numel() == 0:
        return
    lowest, highest = mask.min(), mask.max()
    ones_attend = (lowest >= 0) & (highest == 1)
    checked = tracing.provided(ones_attend | ((lowest < 0) & (highest <= 0)), mask, _DOUBTFUL)
    if checked is None:
        call.refuse(ID, _DOUBTFUL)
        return
    # Both readings in one expression, so that a graph can choose as it runs.
    additive = checked.to(dtype).clamp(min=torch.finfo(dtype).min)
    hidden = -math.inf if _infinity_is_safe(mask) else torch.finfo(dtype).min
    mended = torch.where(ones_attend, torch.zeros_like(additive).masked_fill(mask == 0, hidden), additive)
    # An additive value such as -10000 has no exact half-precision form.
    lossy = dtype in casting.HALVES and not tracing.values_are_hidden(mask) and lowest.item() < -256
    _use(call, mended, lossy)


def _mend_floats(call: Call, mask: Tensor, dtype: torch.dtype) -> None:
    mended = mask.to(dtype)
    if casting.can_overflow(mask.dtype, dtype):
        mended = tracing.provided((mended.isposinf() == mask.isposinf()).all(), mended, casting.TOO_LARGE)
        if mended is None:
            call.refuse(ID, casting.TOO_LARGE)
            return
    # The minimum of a wider dtype becomes -inf, and old releases make NaN of a row of that.
    saturated = mended.clamp(min=torch.finfo(dtype).min)
    mended = torch.where(mask.isneginf(), mended, saturated) if _infinity_is_safe(mask) else saturated
    _use(call, mended, casting.loses_precision(mask.dtype, dtype))


def _use(call: Call, mended: Tensor, lossy: bool) -> None:
    notices.repairing(ID, "the attention mask", call.get("attn_mask").dtype, mended.dtype, lossy)
    call.set("attn_mask", mended)
    if backends.chosen(call, mended.dtype) == "CUDNN_ATTENTION":
        call.set("attn_mask", backends.with_infinite_rows(mended))


def _infinity_is_safe(mask: Tensor) -> bool:
    return _HAS_SAFE_SOFTMAX and mask.device.type in ("cpu", "cuda")
