"""Reads the numbers that the checks need from a GPU in batches, so that it is not waited for at each operator.

A check waits the first time that it runs at a place. If all was well, its later numbers there go into a batch, and the
check goes on as if all were well again. A place whose number turns out to be odd is waited for from then on. A batch
holds only the numbers, and none of the program's tensors.
"""

from __future__ import annotations

import os
import threading
from collections import defaultdict
from collections.abc import Callable
from contextlib import nullcontext
from typing import NamedTuple

import torch
from torch import Tensor

from dtype_autofix.diagnose import places
from dtype_autofix.diagnose.operators import Step

SIZE = 256
_MOST_PLACES = 2**16


class Check(NamedTuple):
    is_odd: Callable[[float], bool]
    when_late: Callable[[list[Reading]], None] | None = None
    """It is given the readings of a batch that have turned out to be odd, in their order."""


class Reading(NamedTuple):
    check: Check
    place: places.Place
    operator: str
    dtype: torch.dtype
    is_of_a_scalar: bool


_is_trusted: dict[Reading, bool] = {}
_batch: list[tuple[Reading, Tensor]] = []
_lock = threading.Lock()


def can_wait_in_a_batch(number: Tensor) -> bool:
    """Another stream's numbers may not be ready when the batch is read."""
    return number.is_cuda and torch.cuda.current_stream(number.device) == torch.cuda.default_stream(number.device)


def is_odd(check: Check, number: Tensor, step: Step, output: Tensor) -> bool:
    if not can_wait_in_a_batch(number):
        return check.is_odd(number.item())
    reading = Reading(check, places.here(), step.operator.name, output.dtype, not output.dim())
    if _is_trusted.get(reading):
        with _lock:
            _batch.append((reading, number))
        if len(_batch) >= SIZE:
            read()
        return False
    if len(_is_trusted) > _MOST_PLACES:
        _is_trusted.clear()
    verdict = check.is_odd(number.item())
    _is_trusted[reading] = _is_trusted.get(reading, True) and not verdict
    return verdict


def read() -> None:
    if not _batch:
        return
    with _lock:
        batch, _batch[:] = _batch[:], []
    alike = defaultdict(list)
    for _, number in batch:
        alike[number.device, number.dtype].append(number)
    numbers = {kind: iter(_read_together(group)) for kind, group in alike.items()}
    odd = [reading for reading, number in batch if reading.check.is_odd(next(numbers[number.device, number.dtype]))]
    _is_trusted.update(dict.fromkeys(odd, False))
    for check in {reading.check for reading in odd}:
        if check.when_late:
            check.when_late([reading for reading in odd if reading.check is check])


def _read_together(numbers: list[Tensor]) -> list[float]:
    with torch.cuda.stream(torch.cuda.default_stream(numbers[0].device)) if numbers[0].is_cuda else nullcontext():
        return torch.stack(numbers).tolist()


def trust_no_place() -> None:
    """For when something has been found whose consequences have to be followed."""
    for reading, is_trusted in list(_is_trusted.items()):
        if is_trusted:
            _is_trusted.pop(reading, None)


if hasattr(os, "register_at_fork"):  # A child cannot use its parent's GPU.
    os.register_at_fork(after_in_child=_batch.clear)
