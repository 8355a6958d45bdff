"""Finds the first operator that made inf or NaN, and follows what it made so that no later operator is blamed."""

from __future__ import annotations

import math

import torch
from torch import Tensor
from torch.utils.data import get_worker_info

from dtype_autofix.core.tensors import base_of
from dtype_autofix.diagnosis import operators
from dtype_autofix.diagnosis.checks import batch_origins
from dtype_autofix.diagnosis.checks.base import Check, Result
from dtype_autofix.diagnosis.checks.causes import Cause, PendingCauses, Trail
from dtype_autofix.diagnosis.checks.new_causes import NewCauses, peak_of, peaks_of_inputs
from dtype_autofix.diagnosis.notes import UNWRITTEN
from dtype_autofix.diagnosis.operators import Operator, OperatorCall
from dtype_autofix.diagnosis.plain_tensors import is_whole, named_tensors_in, storage_of
from dtype_autofix.diagnosis.reads import Reader
from dtype_autofix.diagnosis.state import SharedState
from dtype_autofix.intercept.calls import AFTER, Call
from dtype_autofix.numerics import casting
from dtype_autofix.recording.findings import Gap, InfFromRounding, Unwatched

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


class NonFiniteCheck(Check):
    applies_in_backward = True
    follows_tags = True

    def __init__(self, state: SharedState, pending: PendingCauses) -> None:
        super().__init__(state)
        self._pending, self._new_causes = pending, NewCauses(state, pending, self.facts_of)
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
        takes_values = call.tags and (call.operator.name not in _FACTORIES or call.operator.is_in_place)
        trail = Trail.into(call) if takes_values else None
        dtype, can_be_first = output.dtype, _can_be_first(call, output)
        if trail and call.is_backward and dtype is torch.bool:  # As where backward tests its forward's operand.
            for cause in trail.causes:
                cause.has_been_used_up_by(call)
        if not (trail or can_be_first) or dtype not in casting.FLOATS:
            return None
        if not output.numel():  # As from x[x.isfinite()].
            if trail:
                self._after_a_finite_result(call, result, trail)
            return None
        if trail or dtype is torch.float16:
            return self._look_for_inf_and_nan(call, result, trail, can_be_first)
        return None if len(call.inputs) == 1 and _cannot_make_nan(call) else self._look_for_nan(call, result)

    def _look_for_nan(self, call: OperatorCall, result: Result) -> Reader:
        """An inf in float32 or bfloat16 is often meant, so it counts only where a shadow can show otherwise."""
        [total] = yield [result.tensor.sum()]
        if total != total or (result.notes.shadow and math.isinf(total)):
            peak = peak_of(result.tensor)  # inf and -inf add up to NaN too.
            if not math.isfinite(peak):
                self._follow(call, result, None, math.isnan(peak), can_be_first=True)

    def _look_for_inf_and_nan(
        self, call: OperatorCall, result: Result, trail: Trail | None, can_be_first: bool
    ) -> Reader:
        lowest, highest = yield [result.tensor.amin(), result.tensor.amax()]
        if not math.isfinite(lowest) or not math.isfinite(highest):
            self._follow(call, result, trail, math.isnan(highest), can_be_first)
        elif trail:
            self._after_a_finite_result(call, result, trail)

    def after_a_read(self, call: OperatorCall, number: float) -> None:
        """What the program has read can no longer be discarded."""
        if math.isfinite(number):
            return
        if trail := Trail.into(call):
            trail.report()
        elif UNWRITTEN in call.tags or (math.isnan(number) and self.state.notes.half_dtype):
            self.state.write(Unwatched(Gap.SOURCE_OF_A_NAN, str(self.state.location_of(call).site)))

    def _after_a_workers_batch(self, call: Call) -> None:
        """Report a NaN that leaves a DataLoader's worker, since the main process cannot follow it."""
        for _, tensor in named_tensors_in(call.result) if self._pending.waiting else ():
            trail = self.state.notes.notes_for(tensor).tag
            if type(trail) is Trail and any(each.is_waiting for each in trail.causes):
                trail.report()

    def _follow(
        self, call: OperatorCall, result: Result, trail: Trail | None, has_nan: bool, can_be_first: bool
    ) -> None:
        """Tag a result that holds inf or NaN with its causes, old or new."""
        causes = trail.causes if trail else ()
        if can_be_first and (cause := self._new_causes.of(call, result, trail, has_nan)):
            for earlier in causes:
                if isinstance(earlier.symptom, InfFromRounding):  # The new finding tells of that too.
                    earlier.stop_waiting()
            causes = (cause, *(each for each in causes if each.is_waiting))
        if not causes:
            return
        result.notes.tag = Trail(causes)
        for cause in causes:
            is_harmful = has_nan or not result.tensor.dim() or isinstance(cause.symptom, InfFromRounding)
            cause.has_reached(call, result.notes.address, is_harmful)
            if cause.is_waiting and _has_reached_a_weight(call):
                cause.report()
        _tell_the_shadow(result, causes)

    def _after_a_finite_result(self, call: OperatorCall, result: Result, trail: Trail) -> None:
        """An epsilon that is 0, or a division by inf, leaves zeros from which a NaN may soon follow."""
        output, is_a_part = result.tensor, call.operator.is_in_place and not is_whole(result.tensor)
        if not trail.steps_as_zeros:
            if is_a_part and result.notes.tag is not None and not storage_of(output).isfinite().all():
                return
            # A finite part of a tensor shares its tag, and says nothing of the rest.
            if any(each is output for each in call.inputs) or not all(map(math.isfinite, peaks_of_inputs(call))):
                for cause in trail.causes:
                    cause.has_vanished_in(call)
            _tell_the_shadow(result, trail.causes)
        if trail.steps_as_zeros < _MOST_STEPS_AS_ZEROS and (trail.steps_as_zeros or trail.is_settled):
            causes = tuple(each for each in trail.causes if trail.steps_as_zeros or each.is_settled)
            result.notes.tag = None if output.all() else Trail(causes, trail.steps_as_zeros + 1)


def _tell_the_shadow(result: Result, causes: tuple[Cause, ...]) -> None:
    """The drift that follows from a finding, or from a scaler's overflow, needs no finding of its own."""
    if (shadow := result.notes.shadow) and shadow.history and not shadow.history.cause:
        shadow.history.cause = next((each for each in causes if each.is_settled), None)


def _has_reached_a_weight(call: OperatorCall) -> bool:
    tagged = (tensor for tensor, notes in zip(call.inputs, call.notes) if type(notes.tag) is Trail)
    return any(isinstance(base_of(each), torch.nn.Parameter) for each in tagged)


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
    if name in _FACTORIES or not (call.inputs or call.has_a_subclass) or (name in _HARMLESS and _is_harmless(call)):
        return name == "arange" and output.dtype is torch.float16
    if name in operators.CASTS and call.inputs:
        is_narrowed = output.dtype is torch.float16 and call.inputs[-1].dtype is not torch.float16
        return is_narrowed and not (call.tags and call.tags[-1] is UNWRITTEN)
    return not call.operator.is_in_place or call.overwritten is not None or call.sum_before is not None
