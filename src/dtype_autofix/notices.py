"""What the user is told when a fault is met."""

from __future__ import annotations

import contextlib
import logging
import os
import sys
import threading
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeVar

from dtype_autofix import audit, callsites, registry
from dtype_autofix.text import printable

PREFIX = "dtype-autofix:"

_Function = TypeVar("_Function")


class StrictModeError(RuntimeError):
    """A fault that would have been repaired was met under DTYPE_AUTOFIX=strict."""


class Repair(NamedTuple):
    """All the repairs of one kind at one line share one of these, so memory does not grow with their number."""

    patch: str
    site: callsites.CallSite
    subject: str
    found: Any
    used: Any
    lossy: bool


_lock = threading.RLock()
_counts: Counter[Repair] = Counter()
_announced: set[tuple[str, callsites.CallSite, bool]] = set()


def runs_when_traced(function: _Function) -> _Function:
    """Have dynamo call the function while it traces, and keep the result as a constant.

    This is torch.compiler.assume_constant_result, without the seconds that importing dynamo takes.
    """
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@runs_when_traced
def repairing(
    patch: str,
    subject: str,
    found: Any,
    used: Any,
    lossy: bool = False,
    site: callsites.CallSite | None = None,
    detail: str = "",
) -> bool:
    """Announce that `subject` goes from `found` to `used`. Call it before changing anything: strict mode raises.

    A repair with a `detail` is one of a kind, so it is announced even where others have been.
    """
    repair = Repair(patch, site or callsites.innermost(), subject, found, used, lossy)
    settings = registry.current_settings()
    if settings.mode == "strict":
        raise StrictModeError(f"{PREFIX} {_describe(repair, 'DTYPE_AUTOFIX=strict refuses to repair')}")
    with _lock:
        count = _counts[repair] = _counts[repair] + 1
        is_news = count == 1 and _is_news(repair, site or callsites.model_call())
    if settings.log_folder:
        audit.count(settings.log_folder, repair)
    if is_news or detail:
        warn(_describe(repair, "repaired", detail))
    return True


def warning_of(patch: str, fault: str) -> None:
    """Announce a fault that raises nothing and is not repaired."""
    by_hand = registry.patches()[patch].advice.by_hand
    message = f"{heading(patch, callsites.innermost())}: {fault} Fix by hand: {by_hand}"
    if registry.current_settings().mode == "strict":
        raise StrictModeError(f"{PREFIX} {message}")
    warn(message)


def _is_news(repair: Repair, call: callsites.CallSite) -> bool:
    """One notice serves every layer under one call of a model, but it must not hide a later loss of precision."""
    if (repair.patch, call, True) in _announced or (repair.patch, call, repair.lossy) in _announced:
        return False
    _announced.add((repair.patch, call, repair.lossy))
    return True


def _describe(repair: Repair, verb: str, detail: str = "") -> str:
    remarks = "; ".join(filter(None, ["loses precision" if repair.lossy else "exact", detail]))
    change = f"{repair.subject}, {dtype_name(repair.found)} -> {dtype_name(repair.used)} ({remarks})"
    by_hand = registry.patches()[repair.patch].advice.by_hand
    return f"{heading(repair.patch, repair.site)}: {verb} {change}. Fix by hand: {by_hand}"


def heading(patch: str, site: callsites.CallSite) -> str:
    number = rank()
    return f"{patch} at {site}" + ("" if number is None else f" on rank {number}")


@contextlib.contextmanager
def left_alone(patch: str, reason: str) -> Iterator[None]:
    """Run the call that is about to fail. Its error keeps its type and message, and gains the reason as a note."""
    try:
        yield
    except Exception as error:
        add_reason(error, patch, reason)
        raise


def add_reason(error: Exception, patch: str, reason: str) -> None:
    note = f"{PREFIX} Not repaired by {patch}: {reason}"
    # add_note needs Python 3.11. Before that, the advice at exit prints the notes.
    error.__notes__ = [*(other for other in getattr(error, "__notes__", ()) if other != note), note]


def warn(message: str) -> None:
    # Looked up late, so that an earlier logging.config call has not disabled it.
    logger = logging.getLogger("dtype_autofix")
    if logger.level == logging.NOTSET:
        logger.setLevel(logging.WARNING)  # A quiet root logger is meant for chatter, not for repairs.
    logger.warning("%s %s", PREFIX, printable(message))


def counts() -> Counter[str]:
    totals: Counter[str] = Counter()
    with _lock:
        for repair, count in _counts.items():
            totals[repair.patch] += count
    return totals


def dtype_name(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


def rank() -> int | None:
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank()
    number = os.environ.get("RANK", "")
    return int(number) if number.isdecimal() else None


def _start_afresh() -> None:
    global _lock
    _lock = threading.RLock()
    _counts.clear()
    _announced.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_afresh)
