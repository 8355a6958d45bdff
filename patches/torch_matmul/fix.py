"""Promotes the operands of a matrix product to the wider float, as elementwise operators do."""

from __future__ import annotations

import functools
from types import ModuleType

import torch

from dtype_autofix.authoring import (
    Call,
    Change,
    Decline,
    Plan,
    Repair,
    casting,
    layers,
    on_refusal,
    operands,
    promotion,
    spellings,
    stack,
    tensors_in,
)

_SUBJECT = "an operand of a matrix product"
# Every backend leaves these to torch's own kernels, which want one dtype.
_WANT_ONE_DTYPE = "matmul __matmul__ linalg.matmul mm bmm addmm baddbmm"
# A compiler may write kernels of its own for these, and for a matmul with a vector. A DTensor never does.
_WANT_IT_ON_SHARDS = "mv dot vdot inner addmv addbmm"
_OTHERS = "tensordot chain_matmul cross linalg.multi_dot linalg.vecdot linalg.cross"
# Their products are of a weight that has just been unpacked, and so looks plain.
_QUANTIZERS = ("torchao", "bitsandbytes")


def changes(module: ModuleType) -> list[Change]:
    foresight = {
        _WANT_ONE_DTYPE: _will_refuse,
        _WANT_IT_ON_SHARDS: lambda call: call.tracer == "shards" and _will_refuse(call),
        "einsum": _einsum_will_refuse,
        _OTHERS: None,
    }
    return [
        on_refusal(torch, spellings(torch, names), _promote, will_refuse=will_refuse)
        for names, will_refuse in foresight.items()
    ]


def _promote(call: Call) -> Plan | None:
    if layers.is_conv1d(call) or layers.adds_an_attention_mask(call):
        return None
    plan = _promote_to_complex(call) or promotion.plan(_SUBJECT, call)
    if plan and stack.module_name(stack.nearest_outside()).partition(".")[0] in _QUANTIZERS:
        raise Decline("a quantized weight would be widened. Cast the layer's input to the dtype that it computes in.")
    return plan


def _promote_to_complex(call: Call) -> Plan | None:
    """A real operand becomes complex, as it does for `*`. The cast passes it the real part of its gradient."""
    tensors = list(tensors_in(list(operands.by_place(call).values())))
    if not any(map(casting.is_complex, tensors)) or not all(
        casting.is_float(x) or casting.is_complex(x) for x in tensors
    ):
        return None
    dtype = functools.reduce(torch.promote_types, (each.dtype for each in tensors))
    destination = operands.first_of(call) if operands.is_in_place(call) else call.kwargs.get("out")
    if destination is not None and destination.dtype is not dtype:
        raise Decline("the product is complex, and its destination cannot hold it.", f"make the destination {dtype}.")
    repairs = [Repair(_SUBJECT, each, dtype) for each in dict.fromkeys(x.dtype for x in tensors) if each is not dtype]
    widen = functools.partial(operands.cast_each, lambda tensor: tensor.to(dtype))
    return Plan(repairs, replayed_casts=dict.fromkeys(operands.by_place(call), widen)) if repairs else None


def _will_refuse(call: Call) -> bool:
    floats, fewest_dimensions = operands.floats_of(call), 1 if call.tracer == "shards" else 2
    if len(floats) < 2 or "out" in call.kwargs or any(each.dim() < fewest_dimensions for each in floats[-2:]):
        return False
    has_an_odd_term = call.tracer == "shards" and casting.is_sure_to_be_refused(floats[0], floats[-1])
    return casting.is_sure_to_be_refused(*floats[-2:]) or (has_an_odd_term and call.function.__name__ == "addmm")


def _einsum_will_refuse(call: Call) -> bool:
    """It multiplies elementwise, which promotes, unless it sums over a dimension that both operands have."""
    floats = operands.floats_of(call)
    if call.tracer != "shards" or len(floats) != 2 or not casting.is_sure_to_be_refused(*floats):
        return False
    terms, _, result = call.args[0].replace(" ", "").partition("->")
    first, second = map(_sizes_by_label, terms.split(","), floats)
    return any(first[label] > 1 and second[label] > 1 for label in (first.keys() & second.keys()) - set(result))


def _sizes_by_label(term: str, operand: torch.Tensor) -> dict[str, int]:
    leading, _, trailing = term.partition("...")
    return dict([*zip(leading, operand.shape), *zip(reversed(trailing), reversed(operand.shape))])
