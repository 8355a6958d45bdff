"""Redoes a float16 loss in float32 where the sum of its terms, or their count, has overflowed."""

from __future__ import annotations

import collections
import math
from types import ModuleType
from typing import Any

import torch

from dtype_autofix.authoring import (
    Call,
    Change,
    Plan,
    Repair,
    after,
    casting,
    has_release,
    operands,
    stack,
    tracers,
    values,
)

_FLOAT16_MAX = torch.finfo(torch.float16).max
_MEAN = 1
"""How torch's builtins are told the reduction."""
_REPAIR = Repair("a loss whose sum or count overflowed", torch.float16, torch.float32, is_a_mismatch=False)
_FEWEST_TERMS = 1024
"""Fewer terms overflow only if their mean is over 64, which is not worth waiting for the device at every call."""
_TAKE_CLASSES = {
    "_C._nn.cross_entropy_loss": "input target weight reduction ignore_index label_smoothing",
    "_C._nn.nll_loss_nd": "input target weight reduction ignore_index",
}
_OTHERS = """
    _C._nn.mse_loss _C._nn.l1_loss _C._nn.smooth_l1_loss _C._nn.huber_loss _C._nn.soft_margin_loss
    _C._nn.multi_margin_loss _C._nn.multilabel_margin_loss _C._nn.binary_cross_entropy binary_cross_entropy_with_logits
    kl_div poisson_nll_loss hinge_embedding_loss margin_ranking_loss cosine_embedding_loss triplet_margin_loss
"""
_overflowed: collections.deque[tuple[Any, ...]] = collections.deque(maxlen=1024)
"""The losses and shapes that were last repaired."""


def changes(module: ModuleType) -> list[Change]:
    table = {**_TAKE_CLASSES, **dict.fromkeys(_OTHERS.split(), "input target")}
    # From torch 2.6, mse_loss and l1_loss take weights, and then divide one sum by another in Python.
    sums = {"sum": "input"} if has_release("torch", ">=2.6") else {}
    return [after(torch, table, _redo, when=_is_large_float16), after(torch, sums, _redo_sum, when=_is_large_float16)]


def _is_large_float16(input: Any = None, *_: Any, **__: Any) -> bool:
    if not (isinstance(input, torch.Tensor) and input.dtype is torch.float16):
        return False
    # Asking a symbolic tensor for its size would add a guard to the graph, and torch.jit.trace would record it.
    return not (tracers.is_symbolic(input) or torch._C._is_tracing()) and input.numel() >= _FEWEST_TERMS


def _redo_sum(call: Call) -> Plan | None:
    return _redo(call) if stack.module_name(stack.nearest_outside()) == "torch.nn.functional" else None


def _redo(call: Call) -> Plan | None:
    loss = call.result
    if call.tracer in ("graph", "jit") or not casting.is_plain(loss) or loss.dtype is not torch.float16 or loss.dim():
        return None
    if not operands.floats_of(call) or (terms := _terms(call)) < _FEWEST_TERMS:
        return None
    kind = (call.function, call.get("input").shape, call.get("reduction"))
    if not values.can_be_read(loss):  # A CUDA graph is being captured, and has to do what its warm-up did.
        return Plan([_REPAIR], call=_in_float32(call)) if kind in _overflowed else None
    with torch.no_grad(), values.unobserved():
        # CUDA divides in float32, so its value is right. But it keeps the divisor in float16 for backward.
        measures = values.read(torch.stack([loss.float(), _divisor_in_backward(call, terms).half().float()]))
        if measures is None:
            return None
        value, divisor = measures
        count_can_overflow = terms > _FLOAT16_MAX or call.get("weight") is not None
        if math.isfinite(value) and not (value == 0 and count_can_overflow) and not math.isinf(divisor):
            return None
        right = _in_float32(call).run().item()
    # A loss that is NaN in float32 too has another cause. One that rounds to 0 in float16 was right.
    if not math.isfinite(right) or (value == 0 and abs(right) <= casting.LARGEST_THAT_IS_ZERO_IN_FLOAT16):
        return None
    _overflowed.append(kind)
    return Plan([_REPAIR], call=_in_float32(call))


def _divisor_in_backward(call: Call, terms: int) -> torch.Tensor:
    """The number of class ids that count in a mean, or the sum of their weights. 0 where that is of no concern."""
    ids, weight, ignored = call.get("target"), call.get("weight"), call.get("ignore_index")
    is_a_mean_over_ids = ignored is not None and call.get("reduction") == _MEAN and not ids.is_floating_point()
    if not (is_a_mean_over_ids and call.result.requires_grad and (weight is not None or terms > _FLOAT16_MAX)):
        return call.result.new_zeros(())
    counts = ids.long() != ignored
    return (counts if weight is None else weight.float()[ids.long() * counts] * counts).sum()


def _terms(call: Call) -> int:
    has_one_for_each_target = "ignore_index" in call.names and not call.get("label_smoothing")
    return call.get("target" if has_one_for_each_target else "input").numel()


def _in_float32(call: Call) -> Call:
    return call.with_casts(operands.casts(call, torch.float32))
