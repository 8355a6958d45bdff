"""Records samples of a run's numbers up to the first update of the weights. After it, two right runs part ways."""

from __future__ import annotations

import contextlib
import os
from collections import Counter
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import get_worker_info

from dtype_autofix.context import tracers
from dtype_autofix.core import callsites
from dtype_autofix.core.tensors import tensors_in
from dtype_autofix.fix import launch
from dtype_autofix.fix.records import CallId, TensorSample
from dtype_autofix.fix.trace.statements import ShadowOf
from dtype_autofix.recording import samples
from dtype_autofix.recording.sinks import Recorder

_LOWEST = -6e4
"""A mask hides a score with anything below this, and an edit may saturate it."""
_READS = """
    item tolist numpy __array__ __float__ __int__ __bool__ __repr__ __format__ __reduce_ex__ backward
"""
_LEAVE_TORCH = frozenset(_READS.split())
_MOST_EXECUTIONS = 1000
"""Of each call. A program that only infers has no update to end the samples."""


class Sampler:
    def __init__(self, recorder: Recorder, shadow_of: ShadowOf | None) -> None:
        self.is_on, self._has_run_backward, self._shadow_of = True, False, shadow_of
        self._recorder, self._edited = recorder, os.environ.get(launch.EDITED_FUNCTIONS, "").split()
        self._executions: Counter[CallId] = Counter()

    def stop(self, *_: Any) -> None:
        self.is_on = False

    def after_call(
        self, call: CallId, operands: list[Tensor], results: list[Tensor], was_repaired: bool, is_in_place: bool
    ) -> None:
        self._has_run_backward |= call.function in ("backward", "grad")
        if self._has_run_backward and (is_in_place or call.function == "data") and _is_a_weight(*operands[:1]):
            return self.stop()  # An update that is written by hand.
        self._executions[call] += 1
        if call.function in _LEAVE_TORCH:
            self._record(call, operands, self._shadow_of)
        elif was_repaired or call.function in self._edited:
            self._record(call, results, None)
        return None

    def after_a_model(self, call: CallId, result: Any) -> None:
        if self.is_on:
            self._executions[call] += 1
            parts = list(result.values()) if isinstance(result, dict) else result
            self._record(call, list(tensors_in(parts)), self._shadow_of)

    def _record(self, call: CallId, tensors: list[Tensor], shadow_of: ShadowOf | None) -> None:
        if (number := self._executions[call]) <= _MOST_EXECUTIONS and not get_worker_info():  # Workers have no order.
            for position, tensor in enumerate(tensors):
                place = launch.seed(), callsites.rank() or 0, number, position
                if columns := _columns_of(tensor):
                    shadow = shadow_of and shadow_of(tensor)
                    sample = TensorSample(call, place, columns, () if shadow is None else _columns_of(shadow))
                    self._recorder.write(sample, (call, place))


def _is_a_weight(tensor: Tensor | None = None) -> bool:
    return tensor is not None and tensor.requires_grad and tensor.is_leaf


def _columns_of(tensor: Tensor) -> tuple[tuple[float, ...], ...]:
    if type(tensor) not in (Tensor, torch.nn.Parameter) or tracers.values_are_hidden(tensor):
        return ()
    with contextlib.suppress(RuntimeError):  # Under vmap, or for a sparse or nested tensor.
        sample = samples.sample_of(tensor.detach()).cpu()
        values = (sample.abs() if sample.is_complex() else sample).double().clamp(min=_LOWEST).tolist()
        columns: list[list[float]] = [[] for _ in range(samples.columns_in(tensor.shape, len(values)))]
        for position, value in zip(samples.positions(tensor.numel()), values):
            columns[position % len(columns)].append(value)
        return tuple(map(tuple, columns))
    return ()
