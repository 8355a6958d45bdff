"""Follows which shadows may differ from a real run in float32, because they have taken over rounded values."""

from __future__ import annotations

from torch import Tensor

from dtype_autofix.diagnosis import operators
from dtype_autofix.diagnosis.notes import UNWRITTEN, Doubt, Notes
from dtype_autofix.diagnosis.operators import OperatorCall
from dtype_autofix.diagnosis.plain_tensors import is_whole
from dtype_autofix.diagnosis.shadows.store import WIDER, ShadowStore, can_have_a_shadow

DIFFERENCES = frozenset(["sub", "div", "dist", "mse_loss", "smooth_l1_loss", "huber_loss"])
_TOO_MANY_FOR_CHANCE = 16


def at_first_sight(tensor: Tensor, notes: Notes, shadows: ShadowStore) -> Doubt:
    """The doubt of a tensor that no followed operator has made."""
    if notes.tag is UNWRITTEN:
        return Doubt.NONE
    if tensor.dtype in WIDER or (shadows.have_saved_values and tensor.is_floating_point()):
        return Doubt.ARRIVED_ROUNDED
    return Doubt.TAKEN_OVER if shadows.have_let_values_out else Doubt.NONE


def hand_on(doubt: Doubt, result: Tensor, notes: Notes, has_shadowed_operands: bool, is_taken_over: bool) -> None:
    """Give a result its operands' doubt, or a new one. Integers and booleans are always taken over."""
    if doubt or not notes.doubt or is_whole(result):  # Otherwise the rest of its storage keeps the doubt that it has.
        is_inexact = not doubt and (has_shadowed_operands or result.dtype in WIDER)
        notes.doubt = Doubt.TAKEN_OVER if is_inexact and (is_taken_over or not can_have_a_shadow(result)) else doubt


def is_from_a_kernel(unwritten: Tensor, call: OperatorCall, written: list[Tensor]) -> bool:
    """Whether a call computes with half-precision memory that no operator has written. Triton fills it unseen."""
    name = call.operator.name
    if unwritten.dtype not in WIDER or not unwritten.numel() or name.endswith("_like") or name.startswith("new_"):
        return False
    is_moved = name in operators.CASTS or name in operators.MOVING
    return not is_moved and all(unwritten is not each for each in (*written, call.unread_input()))


def may_compare_copies(call: OperatorCall, loaded: int) -> bool:
    """Whether the operands, if they are equal, are the results of a model and of its reloaded copy.

    `loaded` is how many of them come from a checkpoint. If both do, rounding may have made a few values equal.
    """
    if not loaded or len(call.inputs) != 2 or "out" in call.kwargs:
        return False
    first, second = call.inputs
    are_alike = (first.shape, first.dtype, first.device) == (second.shape, second.dtype, second.device)
    return are_alike and first is not second and (loaded == 1 or first.numel() >= _TOO_MANY_FOR_CHANCE)
