"""What the checks remember about a tensor. It is kept for the tensor's storage, so that views need no work."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from dtype_autofix.context import tracers
from dtype_autofix.diagnosis.plain_tensors import PLAIN_TYPES
from dtype_autofix.recording.records import Location

UNWRITTEN = object()
"""The tag of memory that nothing has been written to."""
_FEWEST_BETWEEN_SWEEPS = 512

address_of = getattr(torch._C, "_storage_address", lambda tensor: tensor.untyped_storage()._cdata)


class Origin(NamedTuple):
    """Where a dtype was first made."""

    dtype: torch.dtype
    location: Location
    operator: str
    earlier: Any = None
    """The origin of the tensor that was cast to make this one."""


class Notes:
    """Each field belongs to one check, and most stay unset."""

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
    is_a_weight = False

    def __init__(self, address: int, weak_reference: int) -> None:
        self.address, self.weak_reference = address, weak_reference

    def __del__(self, free: Any = UntypedStorage._free_weak_ref) -> None:
        free(self.weak_reference)


class NoteTable:
    """A weak reference keeps no memory of a storage alive, but does keep its address from being used again."""

    def __init__(self) -> None:
        self._by_address: dict[int, Notes] = {}
        self._next_sweep = _FEWEST_BETWEEN_SWEEPS

    def __len__(self) -> int:
        return len(self._by_address)

    def notes_for(self, tensor: Tensor) -> Any:
        """The tensor's notes, which may be new. None for a tensor whose values cannot be read."""
        if tensor.layout is not torch.strided or tensor.is_nested:
            return None
        if type(tensor) not in PLAIN_TYPES and tracers.is_symbolic(tensor):
            return None
        if (notes := self._by_address.get(address := address_of(tensor))) is None:
            if tensor.is_meta or tensor.is_quantized or tensor._is_zerotensor():
                return None
            notes = self._by_address[address] = Notes(address, tensor.untyped_storage()._weak_ref())
            if len(self._by_address) > self._next_sweep:
                self.forget_freed_storages()
        return notes

    def forget_freed_storages(self) -> None:
        for notes in self.all():
            if UntypedStorage._expired(notes.weak_reference):
                self._by_address.pop(notes.address, None)
        self._next_sweep = 2 * len(self._by_address) + _FEWEST_BETWEEN_SWEEPS

    def all(self) -> list[Notes]:
        return list(self._by_address.values())

    def clear(self) -> None:
        self._by_address.clear()
