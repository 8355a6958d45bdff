"""Finds an attention mask of 0 and 1 that is added to the scores, and so hides nothing."""

from __future__ import annotations

import torch
from torch import Tensor

from dtype_autofix.diagnose import batches, findings, places, tags
from dtype_autofix.diagnose.operators import Step

_SOFTMAX = ("softmax", "safe_softmax")
_ADDING = ("add", "baddbmm")
_ON_THE_WAY_TO_SOFTMAX = (
    *_ADDING,
    "sub",
    "div",
    "to_copy",
    "clone",
    "maximum",
    "clamp",
    "clamp_min",
    "constant_pad_nd",
)
_ZERO_OR_ONE = batches.Check(lambda value: value in (0, 1))
_IS_TRUE = batches.Check(bool)
_MESSAGE = "an attention mask holds only 0 and 1. It is added to the scores, so it hides nothing."
_BY_HAND = (
    "give an additive mask: 0 where a token may be seen, and torch.finfo(dtype).min where it is hidden. A bool mask "
    "also does for scaled_dot_product_attention (True is seen) and nn.MultiheadAttention (True is hidden), but not "
    "for eager attention."
)
_sums = tags.Table()
"""For what such a mask has been added to, the place of that."""


def look(step: Step, output: Tensor) -> None:
    name, place = step.operator.name, None
    if not output.is_floating_point():
        return
    if name in _ADDING and _adds_a_mask(step, output):
        place = places.here()
    elif name in _ON_THE_WAY_TO_SOFTMAX and _sums.entries:
        place = next(filter(None, map(_sums.get, step.inputs)), None)
    elif name in _SOFTMAX and (added_at := _sums.get(step.inputs[0])):
        _tell(step, output, added_at)
    elif "attention" in name and "backward" not in name:
        arguments = step.operator.by_name(step.args, step.kwargs)
        mask = arguments.get("attn_mask", arguments.get("attn_bias"))
        if (
            mask is not None
            and mask.is_floating_point()
            and (_sums.get(mask) or _is_of_zeros_and_ones(mask, step, output))
        ):
            _tell(step, output, places.here())
    if place or _sums.entries:
        _sums.set(output, place)


def _may_be_scores(tensor: Tensor, mask: Tensor) -> bool:
    """A one-hot margin on a batch of logits is no mask, and nor are binary features on a residual path."""
    is_square = tensor.dim() >= 2 and tensor.size(-1) == tensor.size(-2)
    return is_square or tensor.dim() > 3 or (tensor.dim() == 3 and mask.shape != tensor.shape)


def _adds_a_mask(step: Step, output: Tensor) -> bool:
    if places.in_backward() or step.kwargs.get("alpha" if step.operator.name == "add" else "beta", 1) != 1:
        return False
    if step.operator.name == "baddbmm":
        return _is_of_zeros_and_ones(step.inputs[0], step, output)
    terms = step.inputs[step.operator.is_in_place :]
    return any(_may_be_scores(output, each) and _is_of_zeros_and_ones(each, step, output) for each in terms)


def _is_of_zeros_and_ones(mask: Tensor, step: Step, output: Tensor) -> bool:
    """One element settles this for activations. A learned bias may start out as anything."""
    if mask.requires_grad or mask.numel() < 2:
        return False
    if not batches.is_odd(_ZERO_OR_ONE, mask[(-1,) * mask.dim()].to(torch.float32, copy=True), step, output):
        return False
    zeros, ones = mask == 0, mask == 1
    return batches.is_odd(_IS_TRUE, ((zeros | ones).all() & zeros.any() & ones.any()).to(torch.float32), step, output)


def _tell(step: Step, output: Tensor, place: places.Place) -> None:
    findings.tell(findings.Finding("mask_hides_nothing", step.operator.name, output.dtype, _MESSAGE, _BY_HAND), place)
