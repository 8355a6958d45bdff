"""Finds the first operator that made inf or NaN, and follows what it made so that no later operator is blamed."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.data import get_worker_info

from dtype_autofix.diagnosis import operators
from dtype_autofix.diagnosis.checks import batch_origins, overflow
from dtype_autofix.diagnosis.checks.base import Check, Result
from dtype_autofix.diagnosis.checks.causes import Cause, PendingCauses
from dtype_autofix.diagnosis.checks.scalers import LossScalers
from dtype_autofix.diagnosis.notes import UNWRITTEN
from dtype_autofix.diagnosis.operators import Operator, OperatorCall
from dtype_autofix.diagnosis.plain_tensors import named_tensors_in
from dtype_autofix.diagnosis.reads import Reader
from dtype_autofix.diagnosis.state import SharedState
from dtype_autofix.intercept.calls import AFTER, Call
from dtype_autofix.numerics import casting
from dtype_autofix.recording.findings import NotANumber

# These take no values from their operands, so an inf or a NaN in their results was asked for.
_FACTORY_NAMES = """
    empty empty_like empty_strided new_empty new_empty_strided zeros zeros_like new_zeros ones ones_like new_ones full
    full_like new_full scalar_tensor lift_fresh zero fill rand rand_like randn randn_like uniform normal bernoulli
    exponential eye set resize view
"""
# These keep values in a range.
_BOUNDED_NAMES = "sin cos tanh sigmoid round floor ceil sign amp_foreach_non_finite_check_and_unscale"
# In float32 and bfloat16 the other in-place operators are not checked. They are most of an optimizer's step.
_IN_PLACE_WITH_A_DOMAIN = ("div", "addcdiv", "sqrt", "rsqrt", "log", "log2", "log1p", "pow", "acos", "asin", "atanh")
_FACTORIES, _HARMLESS = frozenset(_FACTORY_NAMES.split()), operators.MOVING.union(_BOUNDED_NAMES.split())
_MOST_STEPS_AS_ZEROS = 8


class Trail(NamedTuple):
    """The tag of a tensor that holds a cause's inf or NaN, or the zeros that it has left."""

    cause: Cause
    steps_as_zeros: int = 0


class NonFiniteCheck(Check):
    applies_in_backward = True
    follows_tags = True

    def __init__(self, state: SharedState, pending: PendingCauses) -> None:
        super().__init__(state)
        self._pending, self._scalers = pending, LossScalers(state.session)
        for fetcher in batch_origins.FETCHERS:
            state.session.add(fetcher, "fetch", AFTER, self._after_a_workers_batch, lambda *_: bool(get_worker_info()))

    def applies_to(self, operator: Operator, dtype: torch.dtype) -> bool:
        name = operator.name
        if dtype not in casting.FLOATS or name in _FACTORIES or (name in _HARMLESS and name != "index_put"):
            return False
        if dtype is torch.float16:
            return True
        return name not in operators.CASTS and (not operator.is_in_place or name in _IN_PLACE_WITH_A_DOMAIN)

    def before_op(self, call: OperatorCall) -> None:
        target = call.inputs[0]
        if target.dtype is not torch.float16:
            call.sum_before = target.sum()
        elif call.operator.name != "copy" and not _is_harmless(call):
            call.overwritten = target.clone()

    def after_op(self, call: OperatorCall, result: Result) -> Reader | None:
        output = result.tensor
        trail = call.tag_of_type(Trail) if call.tags and call.operator.name not in _FACTORIES else None
        dtype, can_be_first = output.dtype, _can_be_first(call, output)
        if not (trail or can_be_first) or dtype not in casting.FLOATS or not output.numel():
            return None
        if trail or dtype is torch.float16:
            return self._look_for_inf_and_nan(call, result, trail, can_be_first)
        # An inf in float32 or bfloat16 is no fault of the dtype, and is often meant.
        return None if len(call.inputs) == 1 and _cannot_make_nan(call) else self._look_for_nan(call, result)

    def _look_for_nan(self, call: OperatorCall, result: Result) -> Reader:
        [total] = yield [result.tensor.sum()]
        if total != total and math.isnan(_peak_of(result.tensor)):  # inf and -inf add up to NaN too.
            self._find_the_cause(call, result, None, has_nan=True, can_be_first=True)

    def _look_for_inf_and_nan(
        self, call: OperatorCall, result: Result, trail: Trail | None, can_be_first: bool
    ) -> Reader:
        lowest, highest = yield [result.tensor.amin(), result.tensor.amax()]
        if not math.isfinite(lowest) or not math.isfinite(highest):
            self._find_the_cause(call, result, trail, math.isnan(highest), can_be_first)
        elif trail:
            _follow_zeros(call, result, trail)

    def after_a_read(self, call: OperatorCall, number: float) -> None:
        """What the program has read can no longer be discarded."""
        if not math.isfinite(number) and (trail := call.tag_of_type(Trail)):
            trail.cause.report()

    def _after_a_workers_batch(self, call: Call) -> None:
        """Report a NaN that leaves a DataLoader's worker, which may be killed before its wait is over."""
        for _, tensor in named_tensors_in(call.result) if self._pending.waiting else ():
            if type(trail := self.state.notes.notes_for(tensor).tag) is Trail and trail.cause in self._pending.waiting:
                trail.cause.report()

    def _find_the_cause(
        self, call: OperatorCall, result: Result, trail: Trail | None, has_nan: bool, can_be_first: bool
    ) -> None:
        cause = trail.cause if trail else None
        if can_be_first and (has_nan or result.tensor.dtype is torch.float16) and not _is_explained(call, trail):
            cause = self._new_cause(call, result, is_a_new_nan=has_nan and cause is None) or cause
        if cause:
            result.notes.tag = Trail(cause)
            cause.has_reached_a_result(has_nan, is_a_scalar=not result.tensor.dim())

    def _new_cause(self, call: OperatorCall, result: Result, is_a_new_nan: bool) -> Cause | None:
        facts, has_inf = self.facts_of(call, result), math.inf in _peaks_of_inputs(call)
        if self.state.locator.is_in_a_repair() or self._scalers.is_expected_overflow(has_inf, facts[0]):
            return Cause(self._pending, None)
        wide = overflow.result_in_float32(call, result)
        if wide is not None and (cause := overflow.cause_of(call, result.tensor, wide, facts, self._pending)):
            return cause
        # The in-place operators that are checked by their sum give NaN for the same operands in bfloat16 as in float32.
        is_nan_in_float32 = wide is not None or result.tensor.dtype not in casting.HALVES or call.sum_before is not None
        return Cause(self._pending, NotANumber(*facts, is_nan_in_float32)) if is_a_new_nan else None


def _is_harmless(call: OperatorCall) -> bool:
    accumulates = call.operator.name == "index_put" and len(call.args) > 3 and call.args[3]
    return call.operator.name in _HARMLESS and not accumulates


def _cannot_make_nan(call: OperatorCall) -> bool:
    """Whether it is arithmetic with an ordinary constant, as in `x * 0.5` or `x ** 2`."""
    if call.operator.name not in ("add", "sub", "mul", "div", "pow") or call.kwargs or len(call.args) != 2:
        return False
    constant = call.args[1]
    return (
        type(constant) in (int, float)
        and 1e-30 < abs(constant) < 1e30
        and (call.operator.name != "pow" or constant == 2)
    )


def _can_be_first(call: OperatorCall, output: Tensor) -> bool:
    """Whether the call could make an inf or a NaN from finite operands."""
    name = call.operator.name
    if name in _FACTORIES or not call.inputs or (name in _HARMLESS and _is_harmless(call)):
        return name == "arange" and output.dtype is torch.float16
    if name in operators.CASTS:
        is_narrowed = output.dtype is torch.float16 and call.inputs[-1].dtype is not torch.float16
        return is_narrowed and not (call.tags and call.tags[-1] is UNWRITTEN)
    return not call.operator.is_in_place or call.overwritten is not None or call.sum_before is not None


def _peak_of(tensor: Tensor) -> float:
    """The largest magnitude, which is NaN if the tensor has one."""
    return tensor.abs().max().item() if tensor.numel() else 0.0


def _peaks_of_inputs(call: OperatorCall) -> list[float]:
    inputs = call.inputs
    if call.operator.is_in_place:
        inputs = inputs[1:] if call.overwritten is None else [call.overwritten, *inputs[1:]]
    return [_peak_of(each) for each in inputs if each.dtype in casting.FLOATS]


def _is_explained(call: OperatorCall, trail: Trail | None) -> bool:
    """Whether the inf or NaN came in with the operands."""
    if trail and trail.cause.is_settled and not trail.steps_as_zeros:
        return True
    if call.sum_before is not None and not math.isfinite(call.sum_before.item()):
        return True
    return any(map(math.isnan, [*_peaks_of_inputs(call), *(each for each in call.args if type(each) is float)]))


def _follow_zeros(call: OperatorCall, result: Result, trail: Trail) -> None:
    """An epsilon that is 0, or a division by inf, leaves zeros from which a NaN may follow a few operators later."""
    # A finite part of a tensor shares its tag, and says nothing of the rest.
    if not trail.steps_as_zeros and (call.operator.is_in_place or not all(map(math.isfinite, _peaks_of_inputs(call)))):
        trail.cause.has_vanished_in(call.operator.name)
    if trail.steps_as_zeros < _MOST_STEPS_AS_ZEROS and (trail.steps_as_zeros or trail.cause.is_settled):
        result.notes.tag = None if result.tensor.all() else Trail(trail.cause, trail.steps_as_zeros + 1)
