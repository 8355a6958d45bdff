"""What a loss's integer targets mean."""

from __future__ import annotations

import torch
from torch import Tensor

from dtype_autofix.authoring import Call, Decline, values

_TAKE_CLASS_IDS = ("cross_entropy_loss", "nll_loss_nd", "multi_margin_loss")
_NOT_BINARY = "the targets are not all 0 or 1. Class numbers belong in cross_entropy."
_NOT_ONE_HOT = "the integer targets are neither class ids nor one-hot rows."
_NOT_A_DISTRIBUTION = "kl_div takes a distribution, and these integers are none. Class ids belong in cross_entropy."


def are_class_ids(call: Call) -> bool:
    if call.function.__name__ == "multilabel_margin_loss":
        return True
    return call.function.__name__ in _TAKE_CLASS_IDS and call.get("target").dim() < call.get("input").dim()


def class_ids(call: Call) -> Tensor:
    """As int64. In an unsigned dtype, the -100 that a model pads its labels with has wrapped around."""
    target, logits, ignored = call.get("target"), call.get("input"), call.get("ignore_index")
    ids = target.long()
    if target.dtype is torch.bool or target.dtype.is_signed or not isinstance(ignored, int) or ignored >= 0:
        return ids
    wrapped = ignored % (torch.iinfo(target.dtype).max + 1)
    if wrapped >= logits.size(min(1, logits.dim() - 1)):
        return ids.masked_fill(ids == wrapped, ignored)
    if target.dtype is torch.uint8:  # torch takes bytes in some shapes, and reads this value as a class there.
        return ids
    return values.require(
        (ids != wrapped).all(), ids, f"{wrapped} is a class, and also what {ignored} wraps around to."
    )


def checked(call: Call) -> Tensor | None:
    """The targets of a loss that takes probabilities, if they are such. None for a loss that takes any number."""
    loss, target = call.function.__name__, call.get("target")
    if loss.startswith("binary_cross_entropy"):
        return values.require_zeros_and_ones(target, _NOT_BINARY)
    if loss in _TAKE_CLASS_IDS:
        return _one_hot(call, [1], _NOT_ONE_HOT)
    if loss == "kl_div":
        if call.get("log_target"):
            raise Decline(_NOT_A_DISTRIBUTION)
        return _one_hot(call, [1, -1], _NOT_A_DISTRIBUTION)
    return None


def _one_hot(call: Call, class_dimensions: list[int], otherwise: str) -> Tensor:
    target = call.get("target").long()
    if target.shape != call.get("input").shape:
        raise Decline(otherwise)
    sums_to_one = [(target.sum(min(dimension, target.dim() - 1)) == 1).all() for dimension in class_dimensions]
    return values.require((sums_to_one[0] | sums_to_one[-1]) & (target >= 0).all(), target, otherwise)
