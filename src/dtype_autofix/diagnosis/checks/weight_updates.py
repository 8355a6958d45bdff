"""Checks the update of one of torch's own optimizers as a whole. Its operators are up to half of those in a step."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from dtype_autofix.core.events import dtype_name
from dtype_autofix.core.tensors import tensors_in
from dtype_autofix.diagnosis import mode, reads
from dtype_autofix.diagnosis.checks.causes import Cause, PendingCauses, Trail
from dtype_autofix.diagnosis.checks.evidence import half_dtype_in
from dtype_autofix.diagnosis.plain_tensors import is_plain
from dtype_autofix.diagnosis.state import SharedState
from dtype_autofix.intercept.calls import Call, Plan
from dtype_autofix.recording.findings import NotANumberInUpdate

_WITH_THE_RANGE_OF_FLOAT32 = (torch.float32, torch.bfloat16, torch.float64)


class WeightUpdateCheck:
    def __init__(self, state: SharedState, pending: PendingCauses) -> None:
        self._state, self._pending = state, pending
        state.session.around_stock_updates(self._pause_for_the_update, when=mode.is_on)

    def _pause_for_the_update(self, call: Call) -> Plan | None:
        resume = mode.leave()
        if norms := self._state.safely(self._norms_before, call):
            return Plan(cleanup=functools.partial(self._check_and_resume, call, norms, resume))
        resume()
        return None

    def _norms_before(self, call: Call) -> list[Tensor]:
        """Empty for float16 weights, and where a NaN is being followed already. Those need a look at each operator."""
        weights, gradients = map(call.get, call.names[:2])
        for tensor in (*weights, *gradients):
            if not (is_plain(tensor) and tensor.dtype in _WITH_THE_RANGE_OF_FLOAT32):
                return []
            if type(self._state.notes.notes_for(tensor).tag) is Trail:
                return []
        return _norms_of(weights)

    def _check_and_resume(self, call: Call, norms_before: list[Tensor], resume: Callable[[], Any]) -> None:
        self._state.safely(self._check, call, norms_before)
        resume()

    def _check(self, call: Call, norms_before: list[Tensor]) -> None:
        weights, gradients = map(call.get, call.names[:2])
        if shadows := self._state.shadows:  # They start afresh at each update.
            for tensor in filter(is_plain, tensors_in([*call.args, *call.kwargs.values()])):
                shadows.give_up(tensor)
        values, cause = reads.read([*norms_before, *_norms_of(weights)]), None
        for weight, gradient, before, after in zip(weights, gradients, values, values[len(weights) :]):
            if math.isnan(after) and not math.isnan(before) and not gradient.isnan().any():
                facts = self._state.locator.here(), call.function.__name__, dtype_name(weight.dtype)
                cause = cause or Cause(
                    self._pending, NotANumberInUpdate(*facts, bool(gradient.isinf().any()), half_dtype_in(self._state))
                )
                cause.report()
                self._state.notes.notes_for(weight).tag = Trail((cause,))


def _norms_of(tensors: list[Tensor]) -> list[Tensor]:
    with torch.no_grad():
        return list(torch._foreach_norm(tensors)) if tensors else []
