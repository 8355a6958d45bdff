"""Keeps the package's own failures out of the program, and holds strict mode."""

from __future__ import annotations

from typing import Any, NoReturn

from dtype_autofix.core import callsites, events, registry
from dtype_autofix.core.public import StrictModeError
from dtype_autofix.intercept.calls import Decline, Function

FAILED: Any = object()


class DeliberateError(RuntimeError):
    """An error that a patch means the program to get, so the guard lets it through."""


class Refusal(DeliberateError):
    """A rule refuses a call that the library would have let through, so that a rule further out can repair it."""


def guarded(patch: str, function: Function, *args: Any) -> Any:
    """Run a piece of a patch. If it raises, warn once and return FAILED."""
    try:
        return function(*args)
    except (Decline, DeliberateError, StrictModeError):
        raise
    except Exception as error:
        events.trouble(f"{patch} failed, so the call goes on without it: {error!r}", once_for=patch)
        return FAILED


def _refuse_if_strict(patch: str, what: events.Repair | events.Concern) -> None:
    if is_strict():
        refuse(events.Fault(patch, callsites.innermost(), what))


def is_strict() -> bool:
    return registry.current_settings().mode == "strict"


def refuse(fault: events.Fault) -> NoReturn:
    raise StrictModeError(f"{events.PREFIX} {fault.describe('DTYPE_AUTOFIX=strict refuses to repair')}")


def announce(patch: str, repair: events.Repair, site: callsites.CallSite | None = None) -> None:
    """For a repair that shows only after its call has returned. Any other goes into its rule's plan."""
    _refuse_if_strict(patch, repair)
    events.publish(events.Fault(patch, site or callsites.innermost(), repair))


def warn_of(patch: str, concern: events.Concern, may_be_meant: bool = False) -> None:
    """For a fault that raises nothing and is not repaired. Strict mode refuses it, unless it may be meant."""
    if not may_be_meant:
        _refuse_if_strict(patch, concern)
    events.publish(events.Fault(patch, callsites.innermost(), concern))
