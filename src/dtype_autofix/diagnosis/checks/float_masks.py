"""Finds an attention mask of 0 and 1 that is added to the scores, and so hides nothing."""

from __future__ import annotations

import torch
from torch import Tensor

from dtype_autofix.diagnosis.checks.base import Check, Result
from dtype_autofix.diagnosis.operators import Operator, OperatorCall
from dtype_autofix.diagnosis.reads import Reader
from dtype_autofix.recording.findings import MaskHidesNothing
from dtype_autofix.recording.samples import sample_of

_SOFTMAX = ("softmax", "safe_softmax")
_ADDING = ("add", "baddbmm")
_ON_THE_WAY_TO_SOFTMAX = ("sub", "div", "to_copy", "clone", "maximum", "clamp", "clamp_min", "constant_pad_nd")
_SAMPLE_SIZE = 64


class FloatMaskCheck(Check):
    def applies_to(self, operator: Operator, dtype: torch.dtype) -> bool:
        is_attention = "attention" in operator.name and "backward" not in operator.name
        is_on_the_way = operator.name in _ON_THE_WAY_TO_SOFTMAX and not operator.is_in_place
        return dtype.is_floating_point and (is_attention or is_on_the_way or operator.name in (*_SOFTMAX, *_ADDING))

    def after_op(self, call: OperatorCall, result: Result) -> Reader | None:
        name = call.operator.name
        if "attention" in name:
            return self._check_fused_attention(call, result)
        for notes in call.notes:
            if notes.mask_added_at and name in _SOFTMAX:
                self.state.report(MaskHidesNothing(notes.mask_added_at, *self.facts_of(call, result)[1:]))
            elif notes.mask_added_at:
                result.notes.mask_added_at = notes.mask_added_at
        terms = _terms_that_may_be_masks(call, result.tensor) if name in _ADDING else ()
        return self._check_terms(call, result, terms) if terms else None

    def _check_terms(self, call: OperatorCall, result: Result, terms: list[Tensor]) -> Reader:
        samples = yield [sample_of(each, _SAMPLE_SIZE) for each in terms]
        if any(map(_is_of_zeros_and_ones, terms, samples)):
            result.notes.mask_added_at = self.state.location_of(call)

    def _check_fused_attention(self, call: OperatorCall, result: Result) -> Reader:
        for mask in call.tensors_called(["attn_mask", "attn_bias"]):
            if mask.is_floating_point() and _may_be_a_mask(mask):
                [sample] = yield [sample_of(mask, _SAMPLE_SIZE)]
                if self.state.notes.notes_for(mask).mask_added_at or _is_of_zeros_and_ones(mask, sample):
                    self.state.report(MaskHidesNothing(*self.facts_of(call, result)))


def _terms_that_may_be_masks(call: OperatorCall, output: Tensor) -> list[Tensor]:
    if call.kwargs.get("alpha" if call.operator.name == "add" else "beta", 1) != 1:
        return []
    if call.operator.name == "baddbmm":
        return [each for each in call.inputs[:1] if _may_be_a_mask(each)]
    terms = call.inputs[call.operator.is_in_place :]
    return [each for each in terms if _may_be_a_mask(each) and _may_be_scores(output, each)]


def _may_be_a_mask(tensor: Tensor) -> bool:
    """A learned bias may start out as anything."""
    return not tensor.requires_grad and tensor.numel() > 1 and not tensor.is_complex()


def _may_be_scores(tensor: Tensor, mask: Tensor) -> bool:
    """A one-hot margin on a batch of logits is no mask, and nor are binary features on a residual path."""
    is_square = tensor.dim() >= 2 and tensor.size(-1) == tensor.size(-2)
    return is_square or tensor.dim() > 3 or (tensor.dim() == 3 and mask.shape != tensor.shape)


def _is_of_zeros_and_ones(mask: Tensor, sample: list[float]) -> bool:
    """The sample settles this for activations, and for nearly all additive masks that hide something."""
    if not {0, 1}.issuperset(sample):
        return False
    zeros, ones = mask == 0, mask == 1
    return bool((zeros | ones).all() & zeros.any() & ones.any())
