"""Follows one call of torch: what it does with the values that it is given, and which values it makes."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dtype_autofix.context import tracers
from dtype_autofix.core.events import Repair, dtype_name
from dtype_autofix.core.tensors import base_of, tensors_in
from dtype_autofix.edits.scope import Scope
from dtype_autofix.fix.records import GIVE_AN_ARRAY, CallReached, CastEnds, FaultId, WidenedResult
from dtype_autofix.fix.trace import candidates, trials
from dtype_autofix.fix.trace.candidates import PossibleCast
from dtype_autofix.fix.trace.graph import Value, ValueGraph, is_followed
from dtype_autofix.fix.trace.sampling import Sampler
from dtype_autofix.fix.trace.trials import Trials
from dtype_autofix.intercept.calls import Call
from dtype_autofix.numerics import casting, operands

INTEGERS_TO_TRY = (torch.int64, torch.uint8)
_LARGEST_TO_TRY = 2**27
"""Beyond this many elements, a trial could take more memory than the job has left."""
_SHARE_MEMORY = ("from_numpy", "frombuffer", "as_tensor", "asarray", "detach")
_READ_INTEGERS = ("item", "tolist", "__int__", "__index__")


class Widening(NamedTuple):
    """A repair that has widened some operands from `dtype`, to match the `wide` ones."""

    fault: FaultId
    wide: list[Tensor]
    dtype: torch.dtype
    are_too_wide: bool
    """Whether it is clear at this call that the wide ones are at fault."""


class TracedCall:
    def __init__(self, graph: ValueGraph, cast_trials: Trials, call: Call, name: str) -> None:
        """Look at the operands before the call, which may write to them."""
        self._graph, self._trials, self.call, self.name = graph, cast_trials, call, name
        self.id, user = graph.running_call(name)
        self._instruction = user.f_lasti
        self.tensors = list(tensors_in([*call.args, *call.kwargs.values()]))
        self.values = {id(tensor): graph.value_for(tensor) for tensor in self.tensors}
        self.dtypes_that_avoid_repair: dict[Value, torch.dtype] | None = None
        """For each odd value, once the call has been repaired."""
        self.widening: Widening | None = None
        if graph.recorder.is_new(self.id):
            graph.recorder.write(CallReached(self.id, any(each.dtype in casting.HALVES for each in self.tensors)))
        self._casts_that_end: list[tuple[Value, torch.dtype]] = []
        self._casts_that_differ: list[tuple[Value, torch.dtype]] = []
        if any(self.values.values()):
            self._try_casts()

    def after_call(self, result: Any, sampler: Sampler) -> None:
        is_in_place = trials.is_in_place(self.call)
        made = operands.first_of(self.call) if is_in_place else result
        outputs = list(tensors_in(tuple(made) if isinstance(made, tuple) else made))
        if self.dtypes_that_avoid_repair is not None:
            self._rule_out_after_a_repair(self.dtypes_that_avoid_repair)
        elif not outputs:
            self._rule_out_after_a_read()
        else:
            for value, dtype in self._casts_that_differ:
                self._graph.rule_out(value, [dtype])
        if self.dtypes_that_avoid_repair is None and not self.id.location.library:
            self._graph.note_unrepaired(self.id, self._instruction)
        if sampler.is_on:
            sampler.after_call(self.id, self.tensors, outputs, self.dtypes_that_avoid_repair is not None, is_in_place)
        for output in filter(is_followed, outputs):
            if is_in_place:
                self._follow_a_write(output)
            elif not self.values.get(id(output)):  # `.to` returns its operand if it has nothing to do.
                self._follow_a_result(output, is_the_whole_result=output is result)
        if self.widening and not is_in_place:
            self._try_narrowing(self.widening, outputs)

    def dtypes_that_need_it_too(self, repair: Repair) -> set[torch.dtype]:
        """For a repair of a half dtype: the other half and the integers, where a cast would do them no harm."""
        halves = [each for each in self.tensors if each.dtype is repair.found and each.dtype in casting.HALVES]
        can_be_tried = halves and all(map(_can_be_tried, halves)) and trials.is_safe_to_repeat(self.call)
        if not can_be_tried or self.name in GIVE_AN_ARRAY:
            return set()
        # Some functions make float32 of integers themselves, which is the same unless the result is cast back.
        harmless = set() if repair.result_cast else {torch.float32, torch.complex64}
        return {
            dtype
            for dtype in {*casting.HALVES, *(() if repair.is_a_mismatch else INTEGERS_TO_TRY)} - {repair.found}
            if {each.dtype for each in self._trials.result_of(self.call, halves, dtype)}
            <= (set() if dtype.is_floating_point else harmless)
        }

    def _followed_operands(self) -> list[tuple[Tensor, Value]]:
        return [(tensor, value) for tensor in self.tensors if (value := self.values[id(tensor)])]

    def _try_casts(self) -> None:
        """Find out whether the call would give the same result if an operand had been cast earlier."""
        uncast_result = functools.cache(functools.partial(self._trials.result_of, self.call))
        for tensor, value in self._followed_operands():
            is_a_leaf = tensor.requires_grad and tensor.is_leaf  # A cast of it would have no `.grad`.
            if value.open_dtypes() and (is_a_leaf or not _can_be_tried(tensor)):
                self._graph.rule_out(value)
            self._graph.check_shared_memory(tensor)
            dtypes = value.open_dtypes()
            if tensor.dtype in casting.HALVES:  # Widened earlier, it would change what the model computes in.
                self._casts_that_differ += [(value, dtype) for dtype in dtypes]
            elif dtypes and self._trials.is_due(self.id, value):
                expected = _as_float64(uncast_result()) if value.is_only_promoted else uncast_result()
                for dtype in dtypes:
                    got = self._trials.result_of(self.call, [tensor], dtype)
                    if not (got and trials.agree(expected, got, tensor.dtype, dtype)):
                        self._casts_that_differ.append((value, dtype))
                    elif not tensor.is_floating_point() and all(each.dtype is tensor.dtype for each in got):
                        self._casts_that_end.append((value, dtype))

    def _rule_out_after_a_repair(self, wanted: dict[Value, torch.dtype]) -> None:
        for _, value in self._followed_operands():
            self._graph.rule_out(value, value.possible_dtypes - {wanted.get(value)})

    def _try_narrowing(self, widening: Widening, outputs: list[Tensor]) -> None:
        """Follow the result as a value that an edit could narrow, for as long as that gives the repair's numbers."""
        fault, wide, dtype, _ = widening
        result = self._graph.add(self.id, "", wide[0].dtype, [self.values[id(each)] for each in wide])
        result.possible_dtypes.add(dtype)
        result.is_only_promoted |= wide[0].dtype is torch.float64
        self._graph.recorder.write(WidenedResult(fault, result.key, dtype_name(dtype)))
        for output in filter(is_followed, outputs):
            self._graph.assign(output, result)
        if dtype in result.open_dtypes():
            floats = [each.is_floating_point() for each in outputs]
            got = self._trials.result_of(self.call, wide, dtype) if all(map(_can_be_tried, wide)) else []
            samples = map(trials.Sample.of, outputs if got else ())
            expected = [
                each._replace(dtype=wide[0].dtype) if is_float else each for each, is_float in zip(samples, floats)
            ]
            if not trials.agree(expected, got, wide[0].dtype, dtype):
                self._graph.rule_out(result, [dtype])

    def _rule_out_after_a_read(self) -> None:
        """The numbers leave torch, so nobody can tell what precision they need."""
        for _, value in self._followed_operands():
            gives_the_same = value.dtype in casting.IDS and self.name in _READ_INTEGERS
            harmless = {torch.int64} if gives_the_same else {torch.float32} if value.is_only_promoted else set()
            self._graph.rule_out(value, value.possible_dtypes - harmless)

    def _parents_of(self, output: Tensor) -> list[Value | None]:
        """The operands that an output has its dtype from. A scalar that no edit reaches does not decide that."""
        if output.dtype in casting.HALVES:
            return []
        cast_by_the_repair = () if self.widening and self.widening.are_too_wide else self.dtypes_that_avoid_repair or ()
        alike = [(tensor, self.values[id(tensor)]) for tensor in self.tensors if tensor.dtype is output.dtype]
        return [
            value
            for each, value in alike
            if (value or each.dim() or not output.dim()) and value not in cast_by_the_repair
        ]

    def _follow_a_result(self, output: Tensor, is_the_whole_result: bool) -> None:
        find_casts = (
            functools.partial(self._casts_of, output) if is_the_whole_result and not self.id.location.library else tuple
        )
        value = self._graph.add(self.id, "", output.dtype, self._parents_of(output), find_casts)
        for parent, dtype in self._casts_that_end:
            value.casts_that_end.add((parent, dtype))
            self._graph.recorder.write(CastEnds(value.key, parent.key, dtype_name(dtype)))
        if output._base is not None or id(output) in self.values or self.name in _SHARE_MEMORY:
            self._graph.note_shared_memory(output, value, can_be_read=_can_be_tried(output))
        if output.dtype is torch.float64 and self._mixes_in_a_model(output):
            value.is_only_promoted = True
        self._graph.assign(output, value)

    def _casts_of(self, output: Tensor) -> Iterable[PossibleCast]:
        scope = Scope(self._graph.running_call(self.name)[1])
        if not candidates.is_written_as_a_call_of(scope, self.name):
            return ()
        is_of_integers = bool(self.tensors) and not any(each.is_floating_point() for each in self.tensors)
        return list(candidates.for_a_result(scope, self.name, output.dtype, is_of_integers))

    def _mixes_in_a_model(self, output: Tensor) -> bool:
        """Whether float64 has met a narrower model, as in a training loss. Without a gradient it may be a metric."""
        dtypes = {each.dtype for each in self.tensors if each.is_floating_point()}
        return output.requires_grad and torch.float64 in dtypes and len(dtypes) > 1

    def _follow_a_write(self, output: Tensor) -> None:
        earlier, base = self.values[id(output)], base_of(output)
        if earlier and earlier.shares_memory:
            self._graph.rule_out(earlier)
        parents = [*self._parents_of(output), *([] if base is output else [self._graph.value_for(base)])]
        value = self._graph.add(self.id, "", output.dtype, parents)
        for tensor in filter(is_followed, (output, base)):
            self._graph.assign(tensor, value)


def _can_be_tried(tensor: Tensor) -> bool:
    """Nothing may be read while a CUDA graph is captured."""
    return tensor.numel() <= _LARGEST_TO_TRY and not tracers.values_are_hidden(tensor)


def _as_float64(results: list[trials.Sample]) -> list[trials.Sample]:
    """Take results for float64, so that `agree` compares them with a tolerance and not bit for bit."""
    return [each._replace(dtype=torch.float64) if each.dtype.is_floating_point else each for each in results]
