"""The types that the package offers to programs. `dtype_autofix` loads them when they are first asked for."""

from __future__ import annotations

from typing import Literal, TypedDict


class StrictModeError(RuntimeError):
    """A fault that would have been repaired was met under DTYPE_AUTOFIX=strict."""


class PatchStatus(TypedDict):
    state: Literal["applied", "waiting", "skipped", "absent", "unaffected", "opt-in", "off"]
    reason: str
    fired: int
    """How many repairs and warnings the patch has given in this process."""


class Status(TypedDict):
    mode: Literal["on", "off", "all", "strict"]
    installed: bool
    patches: dict[str, PatchStatus]
