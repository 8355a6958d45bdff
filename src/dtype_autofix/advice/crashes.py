"""Prints advice after the traceback of a dtype error that ends a program, a worker, a thread or a notebook's cell.

It leaves sys.excepthook and threading.excepthook alone: libraries behave differently once those are set, and many
replace them without calling the one before.
"""

from __future__ import annotations

import atexit
import functools
import sys
import threading
import traceback
from collections.abc import Callable
from types import ModuleType, TracebackType
from typing import Any

from dtype_autofix.core import engine
from dtype_autofix.intercept import targets
from dtype_autofix.intercept.calls import AFTER, BEFORE, Call, Function, Plan
from dtype_autofix.intercept.guard import guarded

error_subscribers: list[Callable[[BaseException, dict[str, Any]], None]] = []
"""These are given each dtype error that gets advice, with the tensors of its call."""


def watch() -> None:
    # First, so that a broken wrapt ends the start here, with one message.
    targets.add_internal_hook(traceback, "print_exc", BEFORE, _advise_if_it_ends_the_worker)
    engine.when_imported("IPython.core.interactiveshell", _watch_ipython)
    engine.when_imported("threading", _watch_threads)
    if not (sys.flags.inspect or hasattr(sys, "ps1")):
        atexit.register(_advise_at_exit)
        return
    previous = sys.excepthook

    def excepthook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        previous(kind, error, trace)
        _advise(error)

    sys.excepthook = excepthook


def _watch_ipython(module: ModuleType) -> None:
    targets.add_internal_hook(module.InteractiveShell, "showtraceback", BEFORE, _advise_afterwards)


def _advise_afterwards(call: Call) -> Plan | None:
    error = sys.exc_info()[1]
    return None if error is None else Plan(cleanup=lambda: _advise(error))


def _watch_threads(module: ModuleType) -> None:
    """Each thread is given a function that prints its error. It is not on the stack while the thread runs."""
    targets.add_internal_hook(module, "_make_invoke_excepthook", AFTER, lambda call: Plan(finish=_followed_by_advice))
    for thread in threading.enumerate():  # One of these may be the thread that is importing torch.
        if type(invoke := vars(thread).get("_invoke_excepthook")) is not functools.partial and invoke:
            vars(thread)["_invoke_excepthook"] = _followed_by_advice(invoke)


def _followed_by_advice(print_error: Function) -> Function:
    return functools.partial(_print_and_advise, print_error)


def _print_and_advise(print_error: Function, thread: threading.Thread) -> None:
    error = sys.exc_info()[1]
    print_error(thread)
    if isinstance(error, Exception):
        _advise(error)


def _advise_if_it_ends_the_worker(call: Call) -> Plan | None:
    """multiprocessing catches a worker's error and prints it, so the error never reaches the exit."""
    trace = sys.exc_info()[2]
    return _advise_afterwards(call) if trace and trace.tb_frame.f_code.co_name == "_bootstrap" else None


def _advise_at_exit() -> None:
    error, trace = getattr(sys, "last_value", None), getattr(sys, "last_traceback", None)
    # pytest and IPython set these for errors that they caught, which did not reach the outermost frame.
    if error is not None and trace is not None and trace.tb_frame.f_back is None:
        _advise(error)


def _advise(error: BaseException) -> None:
    guarded("the advice", _print_advice, error)


def _print_advice(error: BaseException) -> None:
    from dtype_autofix.advice import lines  # Only a program that has failed gets here.

    for line in lines.advice_for(error, _publish):
        print(line, file=sys.stderr)


def _publish(error: BaseException, operands: dict[str, Any]) -> None:
    for subscriber in error_subscribers:
        subscriber(error, operands)
