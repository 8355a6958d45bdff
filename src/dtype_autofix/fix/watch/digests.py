"""Records a sample of the tensors that first reach each place, so that the numbers of two runs can be compared."""

from __future__ import annotations

import contextlib

import torch
from torch import Tensor
from torch.utils.data import get_worker_info

from dtype_autofix.core import callsites
from dtype_autofix.fix.watch import flow, records
from dtype_autofix.fix.watch.places import Place
from dtype_autofix.numerics import casting

_SAMPLE_SIZE = 256
_LOWEST = -6e4
"""A mask hides a score with anything below this, and an edit may saturate it."""
_seen: set[Place] = set()


def is_first(place: Place) -> bool:
    is_new = place not in _seen
    _seen.add(place)
    return is_new


def sample_of(tensor: Tensor) -> Tensor:
    flat = tensor.detach().reshape(-1)
    return flat[:: flat.numel() // _SAMPLE_SIZE | 1].clone()


def record(place: Place, tensors: list[Tensor], is_a_source: bool) -> None:
    """No edit can change what a source makes. If that differs between runs, the program is not repeatable."""
    samples: dict[int, list[float]] = {}
    for index, tensor in enumerate(tensors):
        if flow.is_followed(tensor) and not tensor.is_complex():
            with contextlib.suppress(RuntimeError):  # Under vmap, or on the meta device.
                samples[index] = sample_of(tensor).cpu().double().clamp(min=_LOWEST).tolist()
    if any(tensor.dtype in casting.HALVES for tensor in tensors):
        records.write("half precision")
    if samples and get_worker_info() is None:  # Workers reach a place in any order.
        rank = callsites.rank() or 0
        records.write("digest", place=place, rank=rank, samples=samples, is_a_source=is_a_source)
        records.write("seed", rank=rank, seed=torch.initial_seed())
