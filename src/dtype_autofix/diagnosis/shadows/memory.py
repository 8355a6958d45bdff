"""Notices that the memory of the machine or of the job is running out."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path

_LEAST_SHARE_LEFT = 0.03
_ROOT = Path("/")
_CGROUP_VERSIONS = {
    "": ("memory.max", ("anon", "shmem")),
    "memory": ("memory.limit_in_bytes", ("total_rss", "total_shmem")),
}
"""By controller: the file with the limit, and the counts of what cannot be freed. Cached files can be."""


def is_nearly_full() -> bool:
    """Whether little is left. Linux refuses no allocation, and kills the process later."""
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
