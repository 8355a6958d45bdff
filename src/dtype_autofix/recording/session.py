"""A session owns one watched run, and undoes all that it has put in place when it closes."""

from __future__ import annotations

import atexit
import os
import sys
import threading
from collections.abc import Callable
from multiprocessing import util
from types import ModuleType
from typing import Any

from dtype_autofix.advice import crashes
from dtype_autofix.compilers import registration, tables
from dtype_autofix.context import dynamo
from dtype_autofix.intercept import optimizers, targets
from dtype_autofix.intercept.calls import BEFORE, Decide, Function, Plan, every_call
from dtype_autofix.intercept.hooks import Hooks

_fork_subscribers: list[Callable[[], None]] = []
"""Python cannot unregister a handler for forks, so one handler serves every session."""


class Session(Hooks):
    """Hooks that also reach the process's threads, forks, errors and exit."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self._error_subscribers: list[Callable[[BaseException], None]] = []
        self.on_close(_unwrap_in_new_modules, sys.modules.keys() - {"__main__"})

    def add_to_builtins(
        self, owner: Any, table: dict[str, str], stage: str, decide: Decide, when: Function = every_call
    ) -> None:
        """Add a rule to some of torch's builtins. The table has their paths, and the names of their parameters."""
        self.on_close(tables.clear_caches)  # It runs once the builtins are back.
        for path, parameters in table.items():
            self.add(owner, path, stage, decide, when, parameters)
        if not all(
            targets.target_at(*targets.resolve(owner, path)[:2], is_permanent=False).is_permanent for path in table
        ):
            registration.register_wrappers(self)

    def around_stock_updates(self, decide: Decide, when: Callable[[], bool]) -> None:
        """Add a rule before the update of each of torch's own optimizers, unless that is being compiled."""
        for module, name in optimizers.stock_update_functions():
            self.add(module, name, BEFORE, decide, lambda *_, **__: not dynamo.is_tracing() and when())

    def on_new_threads(self, enter: Callable[[], Callable[[], Any]]) -> None:
        """Call `enter` on each thread as it starts, and what that returns as the thread ends."""
        self.add(threading.Thread, "_bootstrap_inner", BEFORE, lambda call: Plan(cleanup=enter()))

    def on_fork(self, forget: Callable[[], None]) -> None:
        """Call a function in each forked child, which must not report its parent's results a second time."""
        self.subscribe(_fork_subscribers, forget)

    def on_error(self, subscriber: Callable[[BaseException], None]) -> None:
        """Give a function each error that ends the program, a worker or a thread."""
        self.subscribe(crashes.error_subscribers, subscriber)
        self._error_subscribers.append(subscriber)

    def close_at_exit(self) -> None:
        """Close the session as this process or one of its forks ends, if it is still open then."""
        atexit.register(self._exit)
        self.on_close(atexit.unregister, self._exit)
        # A worker of multiprocessing may end without atexit, and it begins by dropping its parent's finalizers.
        self._close_as_the_worker_ends()
        util.register_after_fork(self, Session._close_as_the_worker_ends)

    def _close_as_the_worker_ends(self) -> None:
        if util.process.parent_process():  # type: ignore[attr-defined]
            self.on_close(util.Finalize(None, self.close, exitpriority=1).cancel)

    def _exit(self) -> None:
        # The advice for this error is printed only after the session has closed.
        if error := getattr(sys, "last_value", None):
            for subscriber in self._error_subscribers:
                subscriber(error)
        self.close()


def _unwrap_in_new_modules(earlier: set[str]) -> None:
    """A module that has run `from torch import tensor` during the session would keep the wrapper."""
    new = (module for name, module in list(sys.modules.items()) if name not in earlier)
    targets.unwrap_imported_names(module for module in new if type(module) is ModuleType)


def _after_a_fork() -> None:
    for subscriber in _fork_subscribers:
        subscriber()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_a_fork)
