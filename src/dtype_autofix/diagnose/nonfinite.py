"""Finds the first operator that made inf or NaN, and follows what it made so that no later operator is blamed."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from dtype_autofix.diagnose import batches, causes, operators, overflow, places, scalers, tags, zero_constants
from dtype_autofix.diagnose.causes import Cause
from dtype_autofix.diagnose.findings import Finding
from dtype_autofix.diagnose.operators import Step
from dtype_autofix.numerics import casting

# These take no values from their operands, so an inf or a NaN in their results was asked for.
_FACTORIES = """
    empty empty_like empty_strided new_empty new_empty_strided zeros zeros_like new_zeros ones ones_like new_ones full
    full_like new_full scalar_tensor lift_fresh zero fill rand rand_like randn randn_like uniform normal bernoulli
    exponential eye set resize view
"""
# These keep values in a range.
_BOUNDED = "sin cos tanh sigmoid round floor ceil sign amp_foreach_non_finite_check_and_unscale"
# In float32 and bfloat16 the other in-place operators are not checked. They are most of an optimizer's step.
_IN_PLACE_WITH_A_DOMAIN = ("div", "addcdiv", "sqrt", "rsqrt", "log", "log2", "log1p", "pow", "acos", "asin", "atanh")
_IS_A_FACTORY, _IS_HARMLESS = frozenset(_FACTORIES.split()), operators.MOVING.union(_BOUNDED.split())
_LONGEST_WAY_OF_A_ZERO = 8
_NAN_BY_HAND = "look for 0 / 0, 0 * inf, the root or log of a negative number, or a row that is all masked."
_ROUNDED_EARLIER = " If the program is finite in float32, an earlier step has rounded an operand to 0 or 1."


class Trail(NamedTuple):
    """The tag of a tensor that holds a cause's inf or NaN, or the zeros that it has left."""

    cause: Cause
    steps_as_zeros: int = 0


def _note_late_nan(readings: list[batches.Reading]) -> None:
    """The next result that has a NaN of no known cause takes this one on. If none does, the NaN was discarded."""
    first = readings[0]
    message = (
        f"NaN first showed in the result of {first.operator}. That was checked in a batch, so it could not be redone, "
        "and the NaN may have come in with the data."
    )
    cause = Cause(Finding("nan", first.operator, first.dtype, message, _NAN_BY_HAND), first.place)
    _unfollowed[:] = [cause]
    batches.trust_no_place()
    if any(reading.is_of_a_scalar for reading in readings):
        cause.wait()


_NAN = batches.Check(math.isnan, _note_late_nan)
_unfollowed: list[Cause] = []


def look_before(step: Step) -> None:
    target, name = step.inputs[0], step.operator.name
    if target.dtype not in casting.FLOATS or name in _IS_A_FACTORY or _is_harmless(step) or name == "copy":
        return
    if target.dtype is torch.float16:
        step.before = target.clone()
    elif name in _IN_PLACE_WITH_A_DOMAIN:
        step.sum_before = target.sum()


def look(step: Step, output: Tensor) -> None:
    if output.dtype not in casting.FLOATS or not output.numel():
        return
    causes.count_an_operator()
    trail = None if step.operator.name in _IS_A_FACTORY else tags.first(step, Trail)
    can_be_first = _can_be_first(step, output)
    # An overflow is judged by redoing its operator, whose operands would be gone by the time that a batch is read.
    if trail or (can_be_first and output.dtype is torch.float16):
        peak = _peak_if_not_finite(output)
    else:
        peak = output.abs().max().item() if can_be_first and batches.is_odd(_NAN, output.sum(), step, output) else 0.0
    if math.isfinite(peak):
        _follow_zeros(step, output, trail)
        return
    batches.read()
    cause = trail.cause if trail else _unfollowed.pop() if _unfollowed and math.isnan(peak) else None
    # An inf in float32 or bfloat16 is no fault of the dtype, and is often meant.
    if can_be_first and (math.isnan(peak) or output.dtype is torch.float16) and not _is_explained(step, trail):
        cause = _new_cause(step, output, math.isnan(peak), cause) or cause
    if cause:
        tags.put(output, Trail(cause))
        cause.has_reached(math.isnan(peak), not output.dim())


def look_at_a_read(step: Step, number: float) -> None:
    """What the program has read can no longer be discarded."""
    if not math.isfinite(number):
        batches.read()
        if type(trail := tags.get(step.inputs[0])) is Trail:
            trail.cause.tell()


def _is_harmless(step: Step) -> bool:
    accumulates = step.operator.name == "index_put" and len(step.args) > 3 and step.args[3]
    return step.operator.name in _IS_HARMLESS and not accumulates


def _can_be_first(step: Step, output: Tensor) -> bool:
    name = step.operator.name
    if name in _IS_A_FACTORY or _is_harmless(step) or not step.inputs:
        return name == "arange" and output.dtype is torch.float16
    if name in operators.CASTS:
        is_narrowed = output.dtype is torch.float16 and step.inputs[-1].dtype is not torch.float16
        return is_narrowed and step.tags[-1] is not tags.UNWRITTEN
    return not step.operator.is_in_place or step.before is not None or step.sum_before is not None


def _peak_if_not_finite(tensor: Tensor) -> float:
    """Finite if the whole tensor is. Otherwise NaN if it has one, or else inf. One sum settles nearly every call."""
    return 0.0 if not tensor.numel() or math.isfinite(tensor.sum().item()) else tensor.abs().max().item()


def _peaks_of_inputs(step: Step) -> list[float]:
    inputs = step.inputs
    if step.operator.is_in_place:
        inputs = inputs[1:] if step.before is None else [step.before, *inputs[1:]]
    return [_peak_if_not_finite(each) for each in inputs if each.dtype in casting.FLOATS]


def _all_are_finite(tensors: list[Tensor]) -> bool:
    return all(math.isfinite(_peak_if_not_finite(each)) for each in tensors if each.dtype in casting.FLOATS)


def _is_explained(step: Step, trail: Trail | None) -> bool:
    if trail and trail.cause.is_settled and not trail.steps_as_zeros:
        return True
    if step.sum_before is not None and not math.isfinite(step.sum_before.item()):
        return True
    return any(map(math.isnan, [*_peaks_of_inputs(step), *step.constants()]))


def _new_cause(step: Step, output: Tensor, has_nan: bool, earlier: Cause | None) -> Cause | None:
    if places.is_in_a_repair() or scalers.excuses(has_inf=math.inf in _peaks_of_inputs(step)):
        return Cause(None)
    wide = overflow.in_float32(step, output)
    if wide is not None and (cause := overflow.cause_of(step, output, wide)):
        return cause
    if earlier or not has_nan:
        return None
    name = step.operator.name
    # The in-place operators that are checked by their sum give NaN for the same operands in bfloat16 as in float32.
    if wide is None and output.dtype in casting.HALVES and step.sum_before is None:
        message, by_hand = f"{name} made NaN, and could not be redone in float32.", overflow.by_hand(output.dtype)
    else:
        where = "in float32 too" if output.dtype is not torch.float64 else "even in float64"
        message = f"{name} made NaN from operands that had none. It is NaN {where}, so this is not the dtype's fault."
        by_hand = _NAN_BY_HAND + (_ROUNDED_EARLIER if output.dtype in casting.HALVES else "")
    return Cause(Finding("nan", name, output.dtype, message, by_hand))


def _follow_zeros(step: Step, output: Tensor, trail: Trail | None) -> None:
    """An epsilon that is 0, or a division by inf, leaves zeros from which a NaN may follow a few operators later."""
    # A finite part of a tensor shares its tag, and says nothing of the rest.
    if trail and not trail.steps_as_zeros and (step.operator.is_in_place or not _all_are_finite(step.inputs)):
        trail.cause.has_vanished_in(step.operator.name)
    if cause := zero_constants.cause_of(step, output):
        tags.put(output, Trail(cause, 1))
    elif trail and trail.steps_as_zeros < _LONGEST_WAY_OF_A_ZERO and (trail.steps_as_zeros or trail.cause.is_settled):
        tags.put(output, None if output.all() else Trail(trail.cause, trail.steps_as_zeros + 1))
