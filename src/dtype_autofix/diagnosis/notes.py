"""What the checks remember about a tensor. It is kept for the tensor's storage, so that views need no work."""

from __future__ import annotations

import enum
import re
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from dtype_autofix.context import tracers
from dtype_autofix.diagnosis.plain_tensors import PLAIN_TYPES
from dtype_autofix.recording.records import Location

UNWRITTEN = object()
"""The tag of memory that nothing has been written to."""
_FEWEST_BETWEEN_SWEEPS = 64
_ROUNDING = frozenset(
    each
    for each in vars(torch).values()
    if type(each) is torch.dtype and re.search(r"float(4|8|16)|complex32", str(each))
)

address_of = getattr(torch._C, "_storage_address", lambda tensor: tensor.untyped_storage()._cdata)


class Origin(NamedTuple):
    """Where a dtype was first made."""

    dtype: torch.dtype
    location: Location
    operator: str
    earlier: Any = None
    """The origin of the tensor that was cast to make this one."""


class Doubt(enum.IntEnum):
    """Why a run in float32 might have other values than a tensor's shadow. A result takes its operands' highest."""

    NONE = 0
    TAKEN_OVER = 1
    """The shadows have taken over a choice or a value that the program had made from rounded ones."""
    ARRIVED_ROUNDED = 2
    """A tensor was first seen in half precision, or after rounded values were saved. It may be from a checkpoint."""


class Notes:
    """Each field belongs to one check, and most stay unset."""

    address = 0
    tag: Any = None
    """What is special about the values, such as the cause of their NaN. A write of the whole storage clears it."""
    origin: Origin | None = None
    is_an_activation = False
    float64_origin: tuple[Origin, torch.dtype] | None = None
    """For an activation that promotion has made float64: where that dtype came from, and the dtype that it replaced."""
    half_sources: tuple[int, ...] = ()
    """The addresses of the nearest few half-precision tensors of its shape that it was computed from."""
    mask_added_at: Location | None = None
    shadow: Any = None
    doubt: Doubt | None = None
    """It is None until the shadows have met the tensor."""
    is_a_weight = False


class NoteTable:
    """It has a weak reference to each storage. That keeps no memory alive, but keeps the address from being reused."""

    def __init__(self) -> None:
        self._by_address: dict[int, Notes] = {}
        self._next_sweep, self._sweeping = _FEWEST_BETWEEN_SWEEPS, threading.Lock()
        self.half_dtype: torch.dtype | None = None
        """That of the latest tensor with under 32 bits to a float, if the program has had one."""

    def notes_for(self, tensor: Tensor) -> Any:
        """The tensor's notes, which may be new. None for a tensor whose values cannot be read."""
        try:
            notes = self._by_address.get(address_of(tensor))
        except RuntimeError:  # A sparse tensor has no storage.
            return None
        if tensor.is_nested:
            return None
        if notes is None:
            if tensor.is_meta or tensor.is_quantized or tensor._is_zerotensor():
                return None
            if type(tensor) not in PLAIN_TYPES and tracers.is_symbolic(tensor):
                return None
            if tensor.dtype in _ROUNDING:
                self.half_dtype = tensor.dtype
            notes = Notes()
            notes.address = address = tensor.untyped_storage()._weak_ref()
            self._by_address[address] = notes
            if len(self._by_address) > self._next_sweep:
                self.forget_freed_storages()
        return notes

    def all(self) -> list[Notes]:
        return list(self._by_address.values())

    def forget_freed_storages(self) -> None:
        self._forget(UntypedStorage._expired)
        self._next_sweep = 3 * len(self._by_address) // 2 + _FEWEST_BETWEEN_SWEEPS

    def clear(self) -> None:
        self._forget(bool)

    def _forget(self, is_chosen: Callable[[int], bool]) -> None:
        if self._sweeping.acquire(blocking=False):  # Two threads must not free one reference.
            try:
                for address in filter(is_chosen, list(self._by_address)):
                    del self._by_address[address]
                    UntypedStorage._free_weak_ref(address)
            finally:
                self._sweeping.release()
