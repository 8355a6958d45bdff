"""Follows one call of torch: what it does with the values that it is given, and which values it makes."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from dtype_autofix.core.events import dtype_name
from dtype_autofix.core.tensors import base_of, tensors_in
from dtype_autofix.edits.scope import Scope
from dtype_autofix.fix.records import CallReached, CastEnds
from dtype_autofix.fix.trace import candidates, sampling, trials
from dtype_autofix.fix.trace.candidates import PossibleCast
from dtype_autofix.fix.trace.graph import Value, ValueGraph, is_followed
from dtype_autofix.fix.trace.trials import Trials
from dtype_autofix.intercept.calls import Call
from dtype_autofix.numerics import casting, operands

_SHARE_MEMORY = ("from_numpy", "frombuffer", "as_tensor", "asarray", "detach")
_READ_INTEGERS = ("item", "tolist", "__int__", "__index__")


class TracedCall:
    def __init__(self, graph: ValueGraph, cast_trials: Trials, call: Call, name: str) -> None:
        """Look at the operands before the call, which may write to them."""
        self._graph, self._trials, self.call, self.name = graph, cast_trials, call, name
        self.id, _ = graph.running_call(name)
        self.tensors = list(tensors_in([*call.args, *call.kwargs.values()]))
        self.values = {id(tensor): graph.value_for(tensor) for tensor in self.tensors}
        self.dtypes_that_avoid_repair: dict[Value, torch.dtype] | None = None
        """For each odd value, once the call has been repaired."""
        self.too_wide_operands: list[Tensor] = []
        """The odd operands that the repair has left as they were, and widened the others to."""
        self._is_first = graph.recorder.is_new(self.id) and "empty" not in name
        if self._is_first:
            graph.recorder.write(CallReached(self.id, any(each.dtype in casting.HALVES for each in self.tensors)))
            sampling.record_samples(graph.recorder, self.id, self.tensors, is_data=False)
        self._casts_that_end: list[tuple[Value, torch.dtype]] = []
        self._casts_that_differ: list[tuple[Value, torch.dtype]] = []
        if any(self.values.values()):
            self._try_casts()

    def after_call(self, result: Any) -> None:
        is_in_place = trials.is_in_place(self.call)
        made = operands.first_of(self.call) if is_in_place else result
        outputs = list(tensors_in(tuple(made) if isinstance(made, tuple) else made))
        if self.dtypes_that_avoid_repair is not None:
            self._rule_out_after_a_repair(outputs, self.dtypes_that_avoid_repair)
        elif not outputs:
            self._rule_out_after_a_read()
        else:
            for value, dtype in self._casts_that_differ:
                self._graph.rule_out(value, [dtype])
        if self._is_first and not self.tensors:
            sampling.record_samples(self._graph.recorder, self.id, outputs, is_data=True)
        for output in filter(is_followed, outputs):
            if is_in_place:
                self._follow_a_write(output)
            elif not self.values.get(id(output)):  # `.to` returns its operand if it has nothing to do.
                self._follow_a_result(output, is_the_whole_result=output is result)

    def _followed_operands(self) -> list[tuple[Tensor, Value]]:
        return [(tensor, value) for tensor in self.tensors if (value := self.values[id(tensor)])]

    def _try_casts(self) -> None:
        """Find out whether the call would give the same result if an operand had been cast earlier."""
        uncast_result = functools.cache(functools.partial(self._trials.result_of, self.call))
        for tensor, value in self._followed_operands():
            self._graph.check_shared_memory(tensor)
            if tensor.requires_grad and tensor.is_leaf:  # A cast of it would have no `.grad`.
                self._graph.rule_out(value)
            dtypes = value.open_dtypes()
            if tensor.dtype in casting.HALVES:  # Widened earlier, it would change what the model computes in.
                self._casts_that_differ += [(value, dtype) for dtype in dtypes]
            elif dtypes and self._trials.is_due((self.id, value), tensor):
                expected = _as_float64(uncast_result()) if value.is_only_promoted else uncast_result()
                for dtype in dtypes:
                    got = self._trials.result_of(self.call, [tensor], dtype)
                    if not (got and trials.agree(expected, got, tensor.dtype, dtype)):
                        self._casts_that_differ.append((value, dtype))
                    elif not tensor.is_floating_point() and all(each.dtype is tensor.dtype for each in got):
                        self._casts_that_end.append((value, dtype))

    def _rule_out_after_a_repair(self, outputs: list[Tensor], wanted: dict[Value, torch.dtype]) -> None:
        for tensor, value in self._followed_operands():
            self._graph.rule_out(value, value.possible_dtypes - {wanted.get(value)})
            is_too_wide = any(tensor is each for each in self.too_wide_operands)
            if is_too_wide and value.open_dtypes() and self._trials.is_due((self.id, value), tensor):
                got = self._trials.result_of(self.call, self.too_wide_operands, wanted[value])
                expected = [each.to(tensor.dtype) if each.is_floating_point() else each for each in outputs]
                if not trials.agree(expected, got, tensor.dtype, wanted[value]):
                    self._graph.rule_out(value)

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
        cast_by_the_repair = () if self.too_wide_operands else self.dtypes_that_avoid_repair or ()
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
            self._graph.recorder.write(CastEnds(value.key, parent.key, dtype_name(dtype)))
        if output._base is not None or id(output) in self.values or self.name in _SHARE_MEMORY:
            self._graph.note_shared_memory(output, value)
        if output.dtype is torch.float64 and (self.too_wide_operands or self._mixes_in_a_model(output)):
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


def _as_float64(results: list[Tensor]) -> list[Tensor]:
    """Upcast results to float64, so that `agree` compares them with a tolerance and not bit for bit."""
    return [each.double() if each.is_floating_point() else each for each in results]
