"""Tells the user of each fault once, through the `dtype_autofix` logger."""

from __future__ import annotations

import atexit
import logging
import os

from dtype_autofix.core import callsites, events, registry
from dtype_autofix.output import loader_workers
from dtype_autofix.output.text import for_terminal, printable
from dtype_autofix.source import layers

_NAME = "dtype_autofix"
_unregistered = logging.Logger(_NAME)
_unregistered.parent = logging.root
_met: set[events.Fault] = set()
_announced: dict[tuple[str, callsites.CallSite], int] = {}
_offered: set[object] = set()
"""The edits that notices have given."""


def announce(fault: events.Fault) -> None:
    event = fault.event
    if isinstance(event, events.Repair) and not event.detail and not _is_news(fault, event):
        return
    if not loader_workers.another_has_said(notice := fault.describe()):
        warn(notice)


def _is_news(fault: events.Fault, repair: events.Repair) -> bool:
    """One notice serves every layer under one call of a model, but it must not hide a graver repair or an edit."""
    if fault in _met:
        return False
    _met.add(fault)
    call = layers.site_of_the_model_call() or fault.site
    gravity, earlier = int(repair.lossy), _announced.get((fault.patch, call), -1)
    _announced[fault.patch, call] = max(gravity, earlier)
    has_a_new_edit = not _offered.issuperset(fault.edits)
    if has_a_new_edit and _offered:
        atexit.unregister(_name_the_command)
        atexit.register(_name_the_command)
    _offered.update(fault.edits)
    return gravity > earlier or has_a_new_edit


def _name_the_command() -> None:
    session = registry.current_settings().session
    if _offered and not (session and session.kind == "fix"):
        warn("`dtype-autofix fix -- YOUR COMMAND` writes these fixes as a diff, each at its cause.")


def warn(message: str) -> None:
    """Only what a program does to the `dtype_autofix` logger itself can quieten this. Its other settings cannot."""
    # getLogger would register the logger, and a later logging.config call would then disable it.
    logger = logging.getLogger(_NAME) if _NAME in logging.root.manager.loggerDict else _unregistered
    if logger.disabled or logger.level > logging.WARNING:
        return
    # A job's log is read elsewhere, so there the paths stay absolute.
    shown = for_terminal(message) if registry.current_settings().session else printable(message)
    record = logger.makeRecord(_NAME, logging.WARNING, __file__, 0, "%s %s", (events.PREFIX, shown), None)
    if logger.handlers or not logger.propagate or any(_shows(each, record) for each in logging.root.handlers):
        logger.handle(record)
    elif logger.filter(record):
        logging.StreamHandler().handle(record)


def _shows(handler: logging.Handler, record: logging.LogRecord) -> bool:
    is_listening = handler.level <= record.levelno and not isinstance(handler, logging.NullHandler)
    return is_listening and bool(handler.filter(record))


def forget() -> None:
    _met.clear()
    _announced.clear()
    _offered.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=forget)
