"""Keeps the shadows. A storage has one, and a tensor's shadow is the same view of that as the tensor is of its storage.

So views and in-place operators need no other work. A tensor without a shadow counts as exact.
"""

from __future__ import annotations

import math
import struct
from typing import Any

import torch
from torch import Tensor

from dtype_autofix.diagnosis import reads
from dtype_autofix.diagnosis.notes import UNWRITTEN, Doubt, Notes, NoteTable
from dtype_autofix.diagnosis.plain_tensors import is_whole, storage_of
from dtype_autofix.diagnosis.shadows import memory
from dtype_autofix.recording.samples import positions

WIDER = {torch.float16: torch.float32, torch.bfloat16: torch.float32, torch.complex32: torch.complex64}
_SHADOWED = frozenset([*WIDER, *WIDER.values(), torch.float64, torch.complex128])
_BYTES_BETWEEN_SWEEPS = 2**25
_SAMPLE_SIZE = 64
"""Each operator reads several samples. They only place the blame: an output is measured in full."""


class Shadow:
    history: Any = None
    _fingerprint = b""
    """A sample of the storage after the last write that the shadow has followed."""
    _copy: Tensor | None = None
    """All of the storage at that time, where a write to a small part of it is likely. A sample would miss that."""

    def __init__(self, values: Tensor, dtype: torch.dtype) -> None:
        """`values` covers the whole storage, whose real dtype is `dtype`."""
        self.values, self.dtype = values, dtype
        count = values.numel()
        self._layout, self._storage_bytes = (dtype, values.shape, values.stride()), count * _SIZES[dtype]
        self._sampled = (len(chosen := positions(count, _SAMPLE_SIZE)),), (chosen.step,), 0

    def is_laid_out_as(self, tensor: Tensor) -> bool:
        """Whether `values` is itself the tensor's shadow, as it is for most results."""
        return (tensor.dtype, tensor.shape, tensor.stride()) == self._layout

    def sample_of_storage(self, tensor: Tensor) -> Tensor:
        """A view of a sample of the whole storage, given any view of that storage, or `values`."""
        return as_real(tensor).as_strided(*self._sampled)

    def view_for(self, tensor: Tensor) -> Tensor:
        if self.is_laid_out_as(tensor):
            return self.values
        real = tensor if tensor.dtype is self.dtype else torch.view_as_real(tensor)
        view = self.values.as_strided(real.shape, real.stride(), real.storage_offset())
        return view if real is tensor else torch.view_as_complex(view)

    def fits(self, tensor: Tensor) -> bool:
        """False after the storage has been resized, or for a view of it as another dtype."""
        if tensor.untyped_storage().nbytes() != self._storage_bytes:
            return False
        if tensor.dtype is self.dtype:
            return tensor.numel() > 0 and not tensor.is_neg()
        return can_have_a_shadow(tensor) and as_real(tensor).dtype is self.dtype

    def note_a_write(self, tensor: Tensor, fingerprint: list[float]) -> None:
        self._fingerprint = _as_bytes(fingerprint)
        if self._copy is not None:
            with torch.inference_mode():
                self._copy_of(real := _without_repeats(as_real(tensor))).copy_(real)

    def is_stale(self, fingerprint: list[float]) -> bool:
        """NumPy, compiled code and custom kernels write to memory without an operator that the mode could see."""
        return self._copy is None and self._fingerprint not in (_as_bytes(fingerprint), b"")

    def keep_a_copy(self, tensor: Tensor) -> None:
        """For a storage that is written in parts, such as a cache, or whose address the program has taken."""
        if self._copy is None and not self.is_stale(reads.read([self.sample_of_storage(tensor)])[0]):
            self._copy = storage_of(as_real(tensor)).clone()

    def adopt_unseen_writes(self, tensor: Tensor) -> list[Tensor]:
        """If there is a copy, take over the values that differ from it, and list a tensor that tells if any did."""
        if self._copy is None:
            return []
        with torch.inference_mode():  # The shadow may have been made in that mode.
            real = _without_repeats(as_real(tensor))
            copy, wide = self._copy_of(real), self.view_for(real)
            differs = (real != copy) & ~(real.isnan() & copy.isnan())
            wide.copy_(torch.where(differs, real, wide))
            copy.copy_(real)
            return [differs.any()]

    def _copy_of(self, real: Tensor) -> Tensor:
        assert self._copy is not None
        return self._copy.as_strided(real.shape, real.stride(), real.storage_offset())


def _without_repeats(tensor: Tensor) -> Tensor:
    """An expanded tensor cannot be written to."""
    return tensor.as_strided(
        [size if step else 1 for size, step in zip(tensor.shape, tensor.stride())], tensor.stride()
    )


def _as_bytes(values: list[float]) -> bytes:
    """As bytes they take little memory, and NaN equals itself."""
    return struct.pack(f"{len(values)}d", *values)


_SIZES = {dtype: torch.finfo(dtype).bits // 8 for dtype in _SHADOWED if not dtype.is_complex}


class ShadowStore:
    def __init__(self, notes: NoteTable) -> None:
        self._notes, self._bytes_since_sweep = notes, 0
        self.have_let_values_out = False
        """Whether rounded values have gone where no shadow follows, such as into NumPy. They may come back."""
        self.have_saved_values = False

    def shadow_for(self, tensor: Tensor) -> Shadow | None:
        shadow = notes.shadow if (notes := self._notes.notes_for(tensor)) else None
        return shadow if shadow and shadow.fits(tensor) else None

    def from_own_values(self, tensor: Tensor) -> Shadow:
        """Start a shadow that is exact. Unwritten memory gets NaN, which keeps it out of every measure."""
        notes, real = self._notes.notes_for(tensor), as_real(tensor)
        values = storage_of(real).to(WIDER.get(real.dtype, real.dtype), copy=True)
        is_unwritten = notes.tag is UNWRITTEN and not is_whole(tensor)
        return self._add(notes, Shadow(values.fill_(math.nan) if is_unwritten else values, real.dtype))

    def from_result(self, tensor: Tensor, wide: Tensor) -> Shadow:
        """Give a new tensor the result that its operator has computed from shadows."""
        real, real_wide = as_real(tensor), as_real(wide)
        has_same_layout = real.stride() == real_wide.stride() and is_whole(real) and is_whole(real_wide)
        if has_same_layout and real_wide.dtype is WIDER.get(real.dtype, real.dtype):
            return self._add(self._notes.notes_for(tensor), Shadow(real_wide, real.dtype))
        shadow = self.shadow_for(tensor) or self.from_own_values(tensor)  # Several results may share a storage.
        shadow.view_for(tensor).copy_(wide)
        return shadow

    def restart_all(self, written: list[Tensor]) -> None:
        """Let shadows go on from values that the program has written, and that they could not follow."""
        for tensor in written:
            if (shadow := self.shadow_for(tensor)) is None or is_whole(tensor):
                self.drop(tensor)
            else:
                shadow.view_for(tensor).copy_(tensor)
                shadow.note_a_write(tensor, shadow.sample_of_storage(tensor).tolist())

    def drop(self, tensor: Tensor) -> None:
        if notes := self._notes.notes_for(tensor):
            notes.shadow = None

    def give_up(self, tensor: Tensor) -> None:
        """Drop the shadow of a tensor whose values are not exact."""
        if notes := self._notes.notes_for(tensor):
            notes.shadow, notes.doubt = None, notes.doubt or Doubt.TAKEN_OVER

    def give_up_all(self) -> None:
        for notes in self._notes.all():
            notes.shadow, notes.doubt = None, notes.doubt or Doubt.TAKEN_OVER

    def _add(self, notes: Notes, shadow: Shadow) -> Shadow:
        """Also free the shadows of freed tensors in good time."""
        notes.shadow = shadow
        self._bytes_since_sweep += shadow.values.numel() * shadow.values.element_size()
        if self._bytes_since_sweep > _BYTES_BETWEEN_SWEEPS:
            self._bytes_since_sweep = 0
            self._notes.forget_freed_storages()
            if shadow.values.is_cpu and memory.is_nearly_full():
                raise MemoryError
        return shadow


def can_have_a_shadow(tensor: Tensor) -> bool:
    return tensor.dtype in _SHADOWED and tensor.numel() > 0 and not (tensor.is_conj() or tensor.is_neg())


def as_real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor
