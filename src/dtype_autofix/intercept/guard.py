"""Keeps the package's own failures out of the program."""

from __future__ import annotations

import re
from typing import Any

from dtype_autofix.core import events
from dtype_autofix.core.public import StrictModeError
from dtype_autofix.intercept.calls import Decline, Function

FAILED: Any = object()
# The CPU and MPS have no class of error for it.
_NO_MEMORY = re.compile("out of memory|can't allocate memory|not enough memory|ALLOC_FAILED")


class DeliberateError(RuntimeError):
    """An error that a patch means the program to get, so the guard lets it through."""


class RetryInOuterRule(DeliberateError):
    """A rule refuses a call that the library would have let through, so that a rule further out can repair it."""


_MEANT_FOR_THE_CALLER = (Decline, DeliberateError, StrictModeError)


def guarded(patch: str, function: Function, *args: Any) -> Any:
    """Run a piece of a patch. If it raises, warn once and return FAILED."""
    try:
        return function(*args)
    except _MEANT_FOR_THE_CALLER:
        raise
    except Exception as error:
        warn_of_failure(patch, error)
        return FAILED


def guarded_repair(patch: str, function: Function, *args: Any) -> Any:
    """The program corrected by hand would run out of memory too, and may be looking for a batch size that fits."""
    try:
        return function(*args)
    except _MEANT_FOR_THE_CALLER:
        raise
    except Exception as error:
        if is_out_of_memory(error):
            raise
        warn_of_failure(patch, error)
        return FAILED


def is_out_of_memory(error: Exception) -> bool:
    is_worded = isinstance(error, RuntimeError) and _NO_MEMORY.search(str(error))
    return isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError" or bool(is_worded)


def warn_of_failure(patch: str, error: Exception) -> None:
    if not isinstance(error, RecursionError):  # The program's own call may just fit on a stack where ours do not.
        events.internal_warning(f"{patch} failed, so the call goes on without it: {error!r}", once_for=patch)
