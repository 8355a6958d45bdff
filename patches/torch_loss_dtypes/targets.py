"""What a loss's integer targets mean."""

from __future__ import annotations

import torch
from torch import Tensor

from dtype_autofix.authoring import Call, Decline, casting, narrowing, values

_TAKE_CLASS_IDS = ("cross_entropy_loss", "nll_loss_nd", "multi_margin_loss")
_REGRESSIONS = ("mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss")
_SYMMETRIC = (*_REGRESSIONS, "soft_margin_loss")
# Each reason has its own fix, since the usual cast would hide the mistake.
_SWAPPED = (
    "the target needs a gradient and the input does not, so the arguments seem to be swapped.",
    "pass the prediction first, and then the target.",
)
_IMAGE = ("the target is a uint8 image.", "pass target / 255 for predictions in 0..1, or target.float() for 0..255.")
_USE_CROSS_ENTROPY = "give class ids to cross_entropy, or pass target.float() if these numbers are what you mean."
_NOT_BINARY = ("the targets are not all 0 or 1.", _USE_CROSS_ENTROPY)
_NOT_ONE_HOT = ("the integer targets are neither class ids nor one-hot rows.", "pass one class id for each row.")
_NOT_A_DISTRIBUTION = ("kl_div takes a distribution, and these integers are none.", _USE_CROSS_ENTROPY)


def are_class_ids(call: Call) -> bool:
    if call.function.__name__ == "multilabel_margin_loss":
        return True
    return call.function.__name__ in _TAKE_CLASS_IDS and call.get("target").dim() < call.get("input").dim()


def require_the_right_order(call: Call) -> None:
    input, target = call.get("input"), call.get("target")
    is_swapped = casting.is_castable(target) and target.requires_grad and not input.requires_grad
    if is_swapped and call.function.__name__ not in _SYMMETRIC:
        raise Decline(*_SWAPPED)


def number_of_classes(call: Call) -> int:
    logits = call.get("input")
    return logits.size(min(1, logits.dim() - 1))


def class_ids(call: Call) -> Tensor:
    """As int64. In an unsigned dtype, the -100 that a model pads its labels with has wrapped around."""
    target, ignored = call.get("target"), call.get("ignore_index")
    if target.dtype is torch.bool and call.function.__name__ == "multilabel_margin_loss":
        raise Decline(
            "this loss takes rows of class ids that end in -1, and bool targets would be read as 0 and 1.",
            "pass such rows, or use multilabel_soft_margin_loss.",
        )
    ids = target.long()
    if target.dtype is torch.bool or target.dtype.is_signed or not isinstance(ignored, int) or ignored >= 0:
        return ids
    wrapped = ignored % (torch.iinfo(target.dtype).max + 1)
    if wrapped >= number_of_classes(call):
        return ids.masked_fill(ids == wrapped, ignored)
    if target.dtype is torch.uint8:  # torch takes bytes in some shapes, and reads this value as a class there.
        return ids
    return values.require(
        (values.readable(ids) != wrapped).all(), ids, f"{wrapped} is a class, and also what {ignored} wraps around to."
    )


def checked(call: Call) -> Tensor | None:
    """The targets, if they are what the loss takes. None where any number will do."""
    loss, target = call.function.__name__, call.get("target")
    if loss == "soft_margin_loss" and target.dtype is torch.bool:
        raise Decline("this loss takes targets of -1 and 1, and False would be 0.", "pass target.float() * 2 - 1.")
    if loss in _REGRESSIONS and casting.may_be_an_image(target):
        return values.require((values.readable(target) <= 1).all(), target, *_IMAGE)
    if loss.startswith("binary_cross_entropy"):
        return values.require_zeros_and_ones(target, *_NOT_BINARY)
    if loss in _TAKE_CLASS_IDS:
        return _one_hot(call, [1], _NOT_ONE_HOT)
    if loss == "kl_div":
        if call.get("log_target"):
            raise Decline(*_NOT_A_DISTRIBUTION)
        return _one_hot(call, [1, -1], _NOT_A_DISTRIBUTION)
    return None


def as_quantities(call: Call, integers: Tensor, dtype: torch.dtype) -> Tensor:
    """Cast integers that the dtype may round. Those that would merge, such as Unix times, are declined."""
    can_be_tested = casting.is_plain(integers) and not integers.is_mps  # MPS has no float64.
    return narrowing.to(dtype, call)(integers.double()) if can_be_tested else integers.to(dtype)


def _one_hot(call: Call, class_dimensions: list[int], otherwise: tuple[str, str]) -> Tensor:
    target = values.readable(call.get("target")).long()
    if target.shape != call.get("input").shape:
        raise Decline(*otherwise)
    sums_to_one = [(target.sum(min(dimension, target.dim() - 1)) == 1).all() for dimension in class_dimensions]
    return values.require((sums_to_one[0] | sums_to_one[-1]) & (target >= 0).all(), target, *otherwise)
