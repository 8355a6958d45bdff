"""Gives scaled_dot_product_attention a mask in a dtype that its kernel reads correctly."""

from __future__ import annotations

from types import ModuleType
from typing import Any

import torch

from dtype_autofix.authoring import Call, Change, Plan, Repair, attention, before, casting, on_refusal

from . import hidden_rows, kernels, masks

_WITHOUT_CUDNN = "upgrade to cuDNN 9.26, or call torch.backends.cuda.enable_cudnn_sdp(False)."


def changes(module: ModuleType) -> list[Change]:
    return [
        on_refusal(torch, attention.TABLE, _mend_refused_mask, will_refuse=_will_be_refused, is_an_operator=False),
        before(torch, attention.TABLE, _mend_misread_mask, when=_may_be_misread),
    ]


def _may_be_misread(
    query: Any = None, key: Any = None, value: Any = None, attn_mask: Any = None, *_: Any, **__: Any
) -> bool:
    if attn_mask is None or not (isinstance(attn_mask, torch.Tensor) and isinstance(query, torch.Tensor)):
        return False
    if attn_mask.dtype is torch.float32 and query.dtype is not torch.float32:
        return query.is_cuda or query.dtype is torch.float64
    return query.is_cuda and query.requires_grad


def _dtypes(call: Call) -> tuple[Any, Any]:
    """The operands' dtype and the mask's, as the kernel gets them. Both are None while the operands disagree."""
    if call.get("attn_mask") is None or not attention.is_plain_call(call):
        return None, None
    dtype, *others = {attention.seen_by_kernel(call.get(name)) for name in attention.OPERANDS}
    return (None, None) if others else (dtype, attention.seen_by_kernel(call.get("attn_mask")))


def _mend_refused_mask(call: Call) -> Plan | None:
    dtype, mask_dtype = _dtypes(call)
    if mask_dtype is dtype or mask_dtype not in (*casting.INTEGERS, *casting.FLOATS):
        return None
    if mask_dtype is torch.float32 and not kernels.refuses_float32(call, dtype):
        return None
    return _cast_mask(call, dtype, is_refused=True)


def _will_be_refused(call: Call) -> bool:
    return call.get("attn_mask") is not None and attention.runs_torchs_kernel(call)


def _mend_misread_mask(call: Call) -> Plan | None:
    dtype, mask_dtype = _dtypes(call)
    if mask_dtype is torch.float32 and dtype is not torch.float32:
        is_refused = not call.tracer and kernels.refuses_float32_after_a_draw(call, dtype)
        is_faulty = (is_refused or kernels.misreads_float32(call, dtype)) and attention.runs_torchs_kernel(call)
        averted = (RuntimeError,) if is_refused else ()
        return _cast_mask(call, dtype, is_refused)._replace(averts=averted) if is_faulty else None
    mask = call.get("attn_mask")
    if dtype is None or mask.dtype not in (torch.bool, dtype) or not hidden_rows.are_fatal(call, dtype):
        return None
    if not (attention.runs_torchs_kernel(call) and hidden_rows.are_in(mask)):
        return None
    repair = Repair("the mask's rows that attend to nothing", mask.dtype, "-inf", by_hand=_WITHOUT_CUDNN)
    return Plan([repair], call=call.replace(attn_mask=hidden_rows.written_as_infinity(mask, dtype)))


def _cast_mask(call: Call, dtype: torch.dtype, is_refused: bool) -> Plan:
    mask = call.get("attn_mask")
    is_float = mask.is_floating_point()
    convert, repair = masks.for_floats(mask, dtype, is_refused) if is_float else masks.for_integers(mask, dtype)
    may_meet_the_bug = call.get("query").requires_grad and hidden_rows.has_the_faulty_kernel(mask.device)
    if not may_meet_the_bug and not (mask.is_cuda and mask.dtype is torch.float32):
        return Plan([repair], replayed_casts={"attn_mask": convert})
    # On a GPU, what has to be done depends on the kernel and the length, so each call is looked at afresh.
    mended = convert(mask)
    if hidden_rows.are_fatal(call.replace(attn_mask=mended), dtype):
        mended = hidden_rows.written_as_infinity(mended, dtype)
        hidden_rows.mark_as_safe(mended)
    return Plan([repair], call=call.replace(attn_mask=mended))
