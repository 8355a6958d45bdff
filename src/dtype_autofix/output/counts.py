"""Counts each patch's repairs and warnings in this process, for `status()`."""

from __future__ import annotations

import os
from collections import Counter

from dtype_autofix.core import events

_fired: Counter[str] = Counter()


def add(fault: events.Fault) -> None:
    _fired[fault.patch] += 1


def by_patch() -> Counter[str]:
    return _fired.copy()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_fired.clear)
