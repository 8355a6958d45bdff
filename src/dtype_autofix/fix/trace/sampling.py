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
from dtype_autofix.fix import launch
from dtype_autofix.fix.records import CallId, TensorSample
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
    def __init__(self, recorder: Recorder) -> None:
        self.is_on, self._has_run_backward = True, False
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
        number = self._executions[call] = self._executions[call] + 1
        leaves_torch = call.function in _LEAVE_TORCH
        is_wanted = leaves_torch or was_repaired or call.function in self._edited
        if is_wanted and number <= _MOST_EXECUTIONS and not get_worker_info():  # Workers reach a call in any order.
            for position, tensor in enumerate(operands if leaves_torch else results):
                place = launch.seed(), callsites.rank() or 0, number, position
                if columns := _columns_of(tensor):
                    self._recorder.write(TensorSample(call, place, columns), (call, place))
        return None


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
