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

from dtype_autofix.intercept.calls import AFTER, BEFORE, Call, Function, Plan
from dtype_autofix.intercept.guard import guarded
from dtype_autofix.intercept.hooks import PERMANENT

error_subscribers: list[Callable[[BaseException], None]] = []
"""These are given each error that ends a program, a worker, a thread or a notebook's cell."""


def watch() -> None:
    # First, so that a broken wrapt ends the start here, with one message.
    PERMANENT.add(traceback, "print_exc", BEFORE, _advise_if_it_ends_the_worker)
    PERMANENT.when_imported("IPython.core.interactiveshell", _watch_ipython)
    PERMANENT.when_imported("threading", _watch_threads)
    if not (sys.flags.inspect or hasattr(sys, "ps1")):
        atexit.register(_advise_at_exit)
        return
    previous = sys.excepthook

    def excepthook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        previous(kind, error, trace)
        _advise(error)

    sys.excepthook = excepthook


def _watch_ipython(module: ModuleType) -> None:
    PERMANENT.add(module.InteractiveShell, "showtraceback", BEFORE, _advise_afterwards)


def _advise_afterwards(call: Call) -> Plan | None:
    error = sys.exc_info()[1]
    return None if error is None else Plan(cleanup=lambda: _advise(error))


def _watch_threads(module: ModuleType) -> None:
    """Each thread is given a function that prints its error. It is not on the stack while the thread runs."""
    PERMANENT.add(module, "_make_invoke_excepthook", AFTER, lambda call: Plan(finish=_followed_by_advice))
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

    for subscriber in error_subscribers:
        subscriber(error)
    for line in lines.advice_for(error):
        print(line, file=sys.stderr)
