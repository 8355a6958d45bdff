"""Prints each finding once for its place, and hands it to the log and to the command's closing summary."""

from __future__ import annotations

import contextlib
import json
import re
import time
from typing import Any, NamedTuple

from dtype_autofix.core import events, registry
from dtype_autofix.output import loader_workers, log
from dtype_autofix.output.text import printable, say

_NUMBER_IN_A_PATH = re.compile(r"\.\d+\b")
_told: set[str] = set()


class Finding(NamedTuple):
    name: str
    operator: str
    dtype: Any
    message: str
    by_hand: str
    sizes: str = ""


def tell(finding: Finding, place: Any, when: float | None = None) -> None:
    """`when` is the time of the cause, for a finding that has had to wait for its consequence."""
    message = f"in backward, {finding.message}" if place.is_backward else finding.message
    concern = events.Concern("finding", finding.operator, finding.dtype, message, finding.by_hand, finding.sizes)
    fault = events.Fault(finding.name, place.site, concern, place.layer)
    if (key := _key(fault)) not in _told:
        _told.add(key)
        if not loader_workers.another_has_said(key):
            say(printable(fault.describe()))
        log.add(fault)
        _add_to_summary(fault, when)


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


def _add_to_summary(fault: events.Fault, when: float | None) -> None:
    assert isinstance(fault.what, events.Concern)
    record(time=when or time.time(), key=_key(fault), text=printable(f"{fault.heading}: {fault.what.message}"))


def cannot_watch(what: str) -> None:
    if what not in _told:
        _told.add(what)
        record(unwatched=printable(what))


def record(**fields: Any) -> None:
    # A process may outlive the command, which removes the file as it ends.
    with contextlib.suppress(OSError), open(registry.current_settings().findings_file or "", "a") as file:
        file.write(json.dumps(fields) + "\n")
