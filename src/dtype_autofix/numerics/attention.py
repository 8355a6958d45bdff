"""What the patches of scaled_dot_product_attention have to know about it."""

from __future__ import annotations

import torch
from torch import Tensor

from dtype_autofix.context import shards
from dtype_autofix.intercept.calls import Call
from dtype_autofix.numerics import casting, values

OPERANDS = ("query", "key", "value")
TABLE = {"nn.functional.scaled_dot_product_attention": "query key value attn_mask"}
_ZEROS_AND_ONES = (
    "the mask holds floats that are all 0 or 1. A float mask is added to the scores, so this one would hide nothing.",
    "pass it as bool: True attends in scaled_dot_product_attention, and hides in MultiheadAttention.",
)
_hides_nothing = values.LastVerdict()


def require_additive(mask: Tensor) -> Tensor:
    """For a float mask that was refused. A learned bias is additive, whatever it holds."""
    if mask.requires_grad or not mask.numel() or shards.differs_by_rank(mask):
        return mask
    if _hides_nothing.of(whole := shards.local(mask), _is_of_zeros_and_ones) is False:
        return mask
    return values.require(~_is_of_zeros_and_ones(whole), mask, *_ZEROS_AND_ONES)


def _is_of_zeros_and_ones(mask: Tensor) -> Tensor:
    zeros, ones = mask == 0, mask == 1
    return (zeros | ones).all() & zeros.any() & ones.any()


def is_plain_call(call: Call) -> bool:
    mask = call.get("attn_mask")
    return all(casting.is_float(call.get(name)) for name in OPERANDS) and (mask is None or casting.is_castable(mask))


def runs_torchs_kernel(call: Call) -> bool:
    """Only torch's own composite kernel is known to have these faults, and not one that a library has registered."""
    if not is_plain_call(call):
        return False
    device = call.get("query").device.type.upper()
    key = device if hasattr(torch._C.DispatchKey, f"Autograd{device}") else "PrivateUse1"
    return device == "META" or not (_has_kernel(key) or _has_kernel(f"Autograd{key}"))


def seen_by_kernel(operand: Tensor) -> torch.dtype:
    """Old releases do not autocast attention on the CPU."""
    lowered = casting.after_autocast(operand)
    return lowered if lowered is operand.dtype or not operand.is_cpu or _has_kernel("AutocastCPU") else operand.dtype


def _has_kernel(key: str) -> bool:
    return torch._C._dispatch_has_kernel_for_dispatch_key("aten::scaled_dot_product_attention", key)


def saturating_template(mask: Tensor, mended: Tensor) -> str:
    """A Repair's `cast` for an additive mask. A bare cast makes -inf of -1e9, and NaN of a row that is all padding."""
    if mask.is_floating_point() and not casting.can_overflow(mask.dtype, mended.dtype):
        return "{}.to({dtype})"
    clamped = "{}.clamp(min={torch}.finfo({dtype}).min)"
    if not values.read(mended.isneginf().any()):
        return f"{clamped}.to({{dtype}})"
    if values.read((mask.to(mended.dtype).isneginf() == mended.isneginf()).all()):
        return "{}.to({dtype})"
    return f"{clamped}.where({{}}.isfinite(), {{}}).to({{dtype}})"
