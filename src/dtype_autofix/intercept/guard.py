"""Keeps the package's own failures out of the program."""

from __future__ import annotations

from typing import Any

from dtype_autofix.core import events
from dtype_autofix.core.public import StrictModeError
from dtype_autofix.intercept.calls import Decline, Function

FAILED: Any = object()


class DeliberateError(RuntimeError):
    """An error that a patch means the program to get, so the guard lets it through."""


class RetryInOuterRule(DeliberateError):
    """A rule refuses a call that the library would have let through, so that a rule further out can repair it."""


def guarded(patch: str, function: Function, *args: Any) -> Any:
    """Run a piece of a patch. If it raises, warn once and return FAILED."""
    try:
        return function(*args)
    except (Decline, DeliberateError, StrictModeError):
        raise
    except Exception as error:
        warn_of_failure(patch, error)
        return FAILED


def warn_of_failure(patch: str, error: Exception) -> None:
    if not isinstance(error, RecursionError):  # The program's own call may just fit on a stack where ours do not.
        events.internal_warning(f"{patch} failed, so the call goes on without it: {error!r}", once_for=patch)
