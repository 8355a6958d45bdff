"""Frees the twins of freed tensors in good time, and notices that the machine's or the job's memory is running out."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path

from torch import Tensor

from dtype_autofix.diagnose import tags

_BYTES_BETWEEN_SWEEPS = 2**25
_LEAST_SHARE_LEFT = 0.03
_ROOT = Path("/")
_CGROUP_VERSIONS = {
    "": ("memory.max", ("anon", "shmem")),
    "memory": ("memory.limit_in_bytes", ("total_rss", "total_shmem")),
}
"""By controller: the file with the limit, and the counts of what cannot be freed. Cached files can be."""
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
    with contextlib.suppress(OSError):  # Other systems have no such files.
        return any(left < _LEAST_SHARE_LEFT * limit for left, limit in _room_and_limits())
    return False


def _room_and_limits() -> Iterator[tuple[int, int]]:
    """The machine's, and those of each cgroup around this process: a container's, or a cluster job's."""
    machine = _counts_in(_ROOT / "proc/meminfo")
    if "MemAvailable" in machine:
        yield machine["MemAvailable"], machine["MemTotal"]
    for controller, group in re.findall(r"^\d+:(memory|):/(.*)", (_ROOT / "proc/self/cgroup").read_text(), re.M):
        limit_file, held = _CGROUP_VERSIONS[controller]
        for each in Path(group), *Path(group).parents:
            folder = _ROOT / "sys/fs/cgroup" / controller / each
            # A container sees only its own folders, and "max" stands for no limit.
            with contextlib.suppress(OSError, ValueError):
                limit, counts = int((folder / limit_file).read_text()), _counts_in(folder / "memory.stat")
                yield limit - sum(counts.get(name, 0) for name in held), limit


def _counts_in(path: Path) -> dict[str, int]:
    return {name: int(number) for name, number in re.findall(r"^(\w+):? +(\d+)", path.read_text(), re.M)}
