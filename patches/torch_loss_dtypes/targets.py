"""What a loss's integer targets mean."""

from __future__ import annotations

from torch import Tensor

from dtype_autofix.intercept.calls import Call, Decline
from dtype_autofix.numerics import values

_TAKE_CLASS_IDS = ("cross_entropy_loss", "nll_loss_nd", "multi_margin_loss")
_NOT_BINARY = "the targets are not all 0 or 1. Class numbers belong in cross_entropy."
_NOT_ONE_HOT = "the integer targets are neither class ids nor one-hot rows."
_NOT_A_DISTRIBUTION = "kl_div takes a distribution, and these integers are none. Class ids belong in cross_entropy."


def are_class_ids(call: Call) -> bool:
    return call.function.__name__ in _TAKE_CLASS_IDS and call.get("target").dim() < call.get("input").dim()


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
    target = call.get("target")
    if target.shape != call.get("input").shape:
        raise Decline(otherwise)
    sums_to_one = [(target.sum(min(dimension, target.dim() - 1)) == 1).all() for dimension in class_dimensions]
    return values.require((sums_to_one[0] | sums_to_one[-1]) & (target >= 0).all(), target, otherwise)
