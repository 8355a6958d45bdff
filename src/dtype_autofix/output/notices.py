"""Tells the user of each fault once, through the `dtype_autofix` logger."""

from __future__ import annotations

import logging
import os

from dtype_autofix.core import callsites, events
from dtype_autofix.output.text import printable

_met: set[events.Fault] = set()
_announced: set[tuple[str, callsites.CallSite, bool]] = set()


def announce(fault: events.Fault) -> None:
    if fault.repair is None or fault.repair.detail or _is_news(fault, fault.repair.lossy):
        warn(fault.describe())


def _is_news(fault: events.Fault, lossy: bool) -> bool:
    """One notice serves every layer under one call of a model, but it must not hide a later loss of precision."""
    if fault in _met:
        return False
    _met.add(fault)
    call = callsites.model_call() or fault.site
    is_news = (fault.patch, call, True) not in _announced and (fault.patch, call, lossy) not in _announced
    _announced.add((fault.patch, call, lossy))
    return is_news


def warn(message: str) -> None:
    # Looked up late, so that an earlier logging.config call has not disabled it.
    logger = logging.getLogger("dtype_autofix")
    if logger.level == logging.NOTSET:
        logger.setLevel(logging.WARNING)  # A quiet root logger is meant for chatter, not for repairs.
    logger.warning("%s %s", events.PREFIX, printable(message))


def forget() -> None:
    _met.clear()
    _announced.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=forget)
