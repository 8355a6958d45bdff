"""Prints each finding once for its place, and hands it to the log and to the command's closing summary."""

from __future__ import annotations

import atexit
import contextlib
import json
import re
import time
from collections.abc import Callable, Iterable
from multiprocessing import util
from typing import Any, NamedTuple

from dtype_autofix.core import events, registry
from dtype_autofix.core.callsites import CallSite
from dtype_autofix.output import loader_workers, log
from dtype_autofix.output.text import printable, say

_NUMBER_IN_A_PATH = re.compile(r"\.\d+\b")
_ABOUT_ROUNDING = ("updates_lost", "whole_numbers_rounded")
_told: set[str] = set()


class Finding(NamedTuple):
    name: str
    operator: str
    dtype: Any
    message: str
    by_hand: str
    sizes: str = ""


def tell(finding: Finding, place: Any, when: float | None = None, explains: Iterable[CallSite] = ()) -> None:
    """`when` is the time of the cause, for a finding that has had to wait for its consequence.

    `explains` has the lines at which a finding about rounding would be about the same cause.
    """
    message = f"in backward, {finding.message}" if place.is_backward else finding.message
    concern = events.Concern("finding", finding.operator, finding.dtype, message, finding.by_hand, finding.sizes)
    fault = events.Fault(finding.name, place.site, concern, place.layer)
    if is_new(key := _key(fault)):
        if not loader_workers.another_has_said(key):
            say(printable(fault.describe()))
        log.add(fault)
        _add_to_summary(fault, when, explains=[f"{name} {site}" for name in _ABOUT_ROUNDING for site in explains])


def is_new(key: str) -> bool:
    was_told = key in _told
    _told.add(key)
    return not was_told


def forget() -> None:
    _told.clear()


def _key(fault: events.Fault) -> str:
    """The numbered layers of a model are one place, since they are one piece of code."""
    dtype = fault.what.dtype if isinstance(fault.what, events.Concern) else ""
    return f"{fault.patch} {fault.site} {_NUMBER_IN_A_PATH.sub('', fault.layer)} {dtype}"


def add_warning(fault: events.Fault) -> None:
    """A patch's warning is about wrong numbers too, so the summary must not say that nothing was found."""
    if isinstance(fault.what, events.Concern):
        _add_to_summary(fault, None)


def _add_to_summary(fault: events.Fault, when: float | None, **more: Any) -> None:
    assert isinstance(fault.what, events.Concern)
    text = printable(f"{fault.heading}: {fault.what.message}")
    record(time=when or time.time(), key=_key(fault), topic=f"{fault.patch} {fault.site}", text=text, **more)


def cannot_watch(what: str) -> None:
    if is_new(what):
        record(unwatched=printable(what))


def at_the_end(tell_the_rest: Callable[[], None]) -> None:
    """A worker of multiprocessing may end without atexit, and it begins by dropping its parent's finalizers."""

    def in_a_worker(*_: Any) -> None:
        util.Finalize(None, tell_the_rest, exitpriority=1)

    atexit.register(tell_the_rest)
    in_a_worker()
    util.register_after_fork(tell_the_rest, in_a_worker)


def record(**fields: Any) -> None:
    # A process may outlive the command, which removes the file as it ends.
    with contextlib.suppress(OSError), open(registry.current_settings().findings_file or "", "a") as file:
        file.write(json.dumps(fields) + "\n")
