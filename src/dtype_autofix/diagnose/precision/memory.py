"""Frees the twins of freed tensors in good time, and notices that the machine's memory is running out."""

from __future__ import annotations

import re
from pathlib import Path

from torch import Tensor

from dtype_autofix.diagnose import tags

_BYTES_BETWEEN_SWEEPS = 2**25
_LEAST_SHARE_LEFT = 0.03
_MEMINFO = Path("/proc/meminfo")
_bytes_since_sweep = 0


def count(values: Tensor) -> None:
    global _bytes_since_sweep
    _bytes_since_sweep += values.numel() * values.element_size()
    if _bytes_since_sweep > _BYTES_BETWEEN_SWEEPS:
        _bytes_since_sweep = 0
        tags.forget_freed_storages()
        if values.is_cpu and _is_nearly_full():
            raise MemoryError


def _is_nearly_full() -> bool:
    """Linux refuses no allocation. It kills the process later."""
    sizes = dict(re.findall(r"Mem(Total|Available): +(\d+)", _MEMINFO.read_text())) if _MEMINFO.exists() else {}
    return len(sizes) == 2 and int(sizes["Available"]) < _LEAST_SHARE_LEFT * int(sizes["Total"])
