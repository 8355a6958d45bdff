"""Records a sample of the tensors that first reach each call, so that the numbers of two runs can be compared."""

from __future__ import annotations

import contextlib

import torch
from torch import Tensor
from torch.utils.data import get_worker_info

from dtype_autofix.core import callsites
from dtype_autofix.fix.records import CallId, Seed, TensorSample
from dtype_autofix.fix.trace.graph import is_followed
from dtype_autofix.recording import samples
from dtype_autofix.recording.sinks import Recorder

_LOWEST = -6e4
"""A mask hides a score with anything below this, and an edit may saturate it."""
_FEWEST_ROWS = 8


def record_samples(recorder: Recorder, call: CallId, tensors: list[Tensor], is_data: bool) -> None:
    if get_worker_info():  # Workers reach a call in any order.
        return
    rank = callsites.rank() or 0
    for position, tensor in enumerate(tensors):
        if is_followed(tensor) and not tensor.is_complex():
            with contextlib.suppress(RuntimeError):  # Under vmap, or on the meta device.
                recorder.write(
                    TensorSample(call, rank, position, _columns_of(tensor), is_data), (call, position, is_data)
                )
                recorder.write(Seed(rank, torch.initial_seed()))


def _columns_of(tensor: Tensor) -> tuple[tuple[float, ...], ...]:
    values = samples.sample_of(tensor.detach()).cpu().double().clamp(min=_LOWEST).tolist()
    is_a_table = tensor.dim() > 1 and len(values) >= _FEWEST_ROWS * tensor.size(-1) > 0
    columns: list[list[float]] = [[] for _ in range(tensor.size(-1) if is_a_table else 1)]
    for position, value in zip(samples.positions(tensor.numel()), values):
        columns[position % len(columns)].append(value)
    return tuple(map(tuple, columns))
