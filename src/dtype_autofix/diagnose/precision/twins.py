"""Keeps the shadows. A storage has one twin, and a tensor's shadow is the same view of that twin.

So views and in-place operators need no other work. A tensor without a twin is its own shadow.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from dtype_autofix.diagnose import findings, tags
from dtype_autofix.diagnose.precision import memory

WIDER = {torch.float16: torch.float32, torch.bfloat16: torch.float32, torch.complex32: torch.complex64}
_SHADOWED = frozenset([*WIDER, *WIDER.values(), torch.float64, torch.complex128])
_BITS = {2: torch.int16, 4: torch.int32, 8: torch.int64}
_FINGERPRINT_SIZE = 256
_table = tags.Table()


class Twin:
    history: Any = None

    def __init__(self, tensor: Tensor, values: Tensor) -> None:
        self.values, self.dtype = values, tensor.dtype
        self.note_write(tensor)
        _table.set(tensor, self)
        memory.count(values)

    def note_write(self, tensor: Tensor) -> None:
        self._fingerprint = _fingerprint_of(as_real(tensor)).clone()

    def is_current(self, tensor: Tensor) -> bool:
        """NumPy, compiled code and custom kernels write to memory without an operator that the mode could see."""
        return self.fits(tensor) and _fingerprint_of(as_real(tensor)).equal(self._fingerprint)

    def fits(self, tensor: Tensor) -> bool:
        return len(self.values) == _length_of_storage(as_real(tensor))

    def shadow_of(self, tensor: Tensor) -> Tensor:
        real = as_real(tensor)
        shadow = self.values.as_strided(real.shape, real.stride(), real.storage_offset())
        return torch.view_as_complex(shadow) if tensor.is_complex() else shadow


def can_have_one(tensor: Tensor) -> bool:
    return tensor.dtype in _SHADOWED and tensor.numel() > 0 and not (tensor.is_conj() or tensor.is_neg())


def as_real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def last_of(tensor: Tensor) -> Twin | None:
    twin = _table.get(tensor)
    return twin if twin and can_have_one(tensor) and twin.dtype is as_real(tensor).dtype else None


def of(tensor: Tensor) -> Twin | None:
    twin = last_of(tensor)
    if twin is None or twin.is_current(tensor):
        return twin
    findings.cannot_watch("the precision of what was written without torch's operators")
    drop(tensor)
    return None


def from_own_values(tensor: Tensor) -> Twin:
    """Memory that nothing has been written to gets NaN, which keeps it out of every measure."""
    real = as_real(tensor)
    values = real.as_strided((_length_of_storage(real),), (1,), 0).to(WIDER.get(real.dtype, real.dtype), copy=True)
    is_unwritten = tags.get(tensor) is tags.UNWRITTEN and not is_whole(tensor)
    return Twin(real, values.fill_(math.nan) if is_unwritten else values)


def from_result(tensor: Tensor, shadow: Tensor) -> Twin:
    real, wide = as_real(tensor), as_real(shadow)
    has_same_layout = real.stride() == wide.stride() and is_whole(real) and is_whole(wide)
    if has_same_layout and wide.dtype is WIDER.get(real.dtype, real.dtype):
        return Twin(real, wide.as_strided((wide.numel(),), (1,), 0))
    twin = from_own_values(tensor)
    twin.shadow_of(tensor).copy_(shadow)
    return twin


def restart(tensor: Tensor) -> None:
    """The program has written values that the shadow cannot follow, so the shadow goes on from those."""
    twin = _table.get(tensor)
    if twin is None:
        return
    if is_whole(tensor) or twin.dtype is not tensor.dtype or not twin.fits(tensor):
        drop(tensor)
    else:
        twin.shadow_of(tensor).copy_(tensor)
        twin.note_write(tensor)


def drop(tensor: Tensor) -> None:
    _table.set(tensor, None)


def drop_all() -> None:
    _table.entries.clear()


def is_whole(tensor: Tensor) -> bool:
    return tensor.numel() == _length_of_storage(tensor)


def _length_of_storage(tensor: Tensor) -> int:
    return tensor.untyped_storage().nbytes() // tensor.element_size()


def _fingerprint_of(real: Tensor) -> Tensor:
    """Some of the storage's values, as integers, since a NaN is not equal to itself."""
    length = _length_of_storage(real)
    stride = length // _FINGERPRINT_SIZE | 1
    return real.as_strided((length // stride,), (stride,), 0).view(_BITS[real.element_size()])
