"""Lets one thread at a time run an operator with its shadows. Threads that share a tensor also share its twin."""

from __future__ import annotations

import threading
from collections.abc import Callable

_PATIENCE_IN_SECONDS = 2.0
_lock = threading.RLock()


def take() -> Callable[[], None]:
    """The result ends the turn. The wait has a limit: the holder may wait for this thread, or be gone after a fork."""
    global _lock
    while not (lock := _lock).acquire(timeout=_PATIENCE_IN_SECONDS):
        if _lock is lock:
            _lock = threading.RLock()
    return lock.release
