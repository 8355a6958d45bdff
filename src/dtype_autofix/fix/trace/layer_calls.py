"""Makes a value of each argument and each result of a layer that the user's code calls, since an edit can go there."""

from __future__ import annotations

import functools
from typing import Any

from torch import Tensor

from dtype_autofix.edits import arguments
from dtype_autofix.edits.scope import Scope
from dtype_autofix.fix.records import CallId, CallReached
from dtype_autofix.fix.trace import candidates
from dtype_autofix.fix.trace.candidates import PossibleCast
from dtype_autofix.fix.trace.graph import Value, ValueGraph, is_followed
from dtype_autofix.intercept.calls import Call

FUNCTION = "__call__"


class LayerCall:
    def __init__(self, graph: ValueGraph, call: Call, call_id: CallId) -> None:
        """Give each tensor argument a value of its own for as long as the layer runs."""
        self._graph, self._call, self._id = graph, call, call_id
        graph.recorder.write(CallReached(call_id, involves_half=False))
        given = [(place, each) for place, each in (*enumerate(call.args), *call.kwargs.items()) if is_followed(each)]
        self._tensors = [each for _, each in given]
        self._outer_and_inner: dict[int, tuple[Tensor, Value | None, Value]] = {}
        for place, tensor in given:
            if id(tensor) not in self._outer_and_inner:
                outer, find_casts = graph.value_for(tensor), functools.partial(self._casts_of_an_argument, tensor)
                inner = graph.add(call_id, f"argument {place}", tensor.dtype, [outer], find_casts)
                inner.shares_memory = True
                self._outer_and_inner[id(tensor)] = tensor, outer, inner
                graph.assign(tensor, inner)

    def restore_the_arguments(self) -> None:
        for tensor, outer, inner in self._outer_and_inner.values():
            if self._graph.value_for(tensor) is inner:
                self._graph.assign(tensor, outer)

    def follow_the_result(self, result: Any) -> None:
        if is_followed(result) and id(result) not in self._outer_and_inner:
            parents, find_casts = [self._graph.value_for(result)], functools.partial(self._casts_of_the_result, result)
            self._graph.assign(result, self._graph.add(self._id, "result", result.dtype, parents, find_casts))

    def _casts_of_an_argument(self, tensor: Tensor) -> list[PossibleCast]:
        """One edit cannot cast a tensor that is passed twice."""
        scope, call = self._scope(), self._call
        written = [
            each for each in arguments.of_a_call(scope, FUNCTION, call.args, call.kwargs) if each.value is tensor
        ]
        if len(written) != 1 or written[0].node is None or sum(each is tensor for each in self._tensors) > 1:
            return []
        return list(candidates.for_an_argument(scope, written[0], call.args[0]))

    def _casts_of_the_result(self, result: Tensor) -> list[PossibleCast]:
        scope = self._scope()
        is_written = arguments.is_a_call_of(scope, FUNCTION, self._call.args)
        return list(candidates.for_a_result(scope, FUNCTION, result.dtype)) if is_written else []

    def _scope(self) -> Scope:
        return Scope(self._graph.running_call(FUNCTION)[1])
