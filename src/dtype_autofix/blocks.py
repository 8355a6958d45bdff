"""The `with dtype_autofix.diagnose()` block."""

from __future__ import annotations

import contextlib
import functools
import math
import multiprocessing
import numbers
import sys
from multiprocessing import spawn
from types import TracebackType

import torch  # noqa: F401 (under the command, importing it opens the session that a block then shares)

import dtype_autofix
from dtype_autofix.core import events, settings
from dtype_autofix.diagnosis import collector
from dtype_autofix.intercept.calls import BEFORE
from dtype_autofix.intercept.hooks import Hooks
from dtype_autofix.output import notices
from dtype_autofix.recording.findings import Gap, Unwatched
from dtype_autofix.recording.sinks import RecordFolder
from dtype_autofix.reports import live
from dtype_autofix.reports.report import Report


class DiagnoseBlock:
    """A context manager that gives a `Report`, and fills it in as the block ends."""

    def __init__(self, has_precision: bool, max_drift: float | None) -> None:
        if max_drift is None:
            max_drift = settings.DEFAULT_MAX_DRIFT if has_precision else None
        elif isinstance(max_drift, bool) or not isinstance(max_drift, numbers.Real) or not 0 < max_drift < math.inf:
            raise ValueError(f"max_drift has to be a share above 0, such as 0.05 for 5%, and not {max_drift!r}.")
        self._max_drift = max_drift
        self._open: list[tuple[contextlib.ExitStack, collector.Recording]] = []

    def __enter__(self) -> Report:
        report = Report(self._max_drift)
        with contextlib.ExitStack() as steps:
            folder = steps.enter_context(RecordFolder.temporary())
            steps.callback(lambda: report.complete(folder.read()))
            # Where a session is open already, it is the one that logs the findings.
            sink = folder.append if collector.is_open() else functools.partial(live.log_and_store, folder.append)
            steps.callback((hooks := _start_the_package()).close)
            # A forked process inherits the session, and a spawned one does not.
            hooks.add(spawn, "get_preparation_data", BEFORE, lambda _: folder.append(Unwatched(Gap.SPAWNED_PROCESS)))
            if multiprocessing.active_children():
                folder.append(Unwatched(Gap.EARLIER_PROCESS))
            recording = collector.start_recording(folder, sink, self._max_drift)
            steps.callback(recording.stop)
            self._open.append((steps.pop_all(), recording))
        return report

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        steps, recording = self._open.pop()
        with steps:
            if error is not None:
                recording.explain(error)


def _start_the_package() -> Hooks:
    """Where the package is off or not installed, start the parts that a session needs. They repair nothing."""
    hooks = Hooks("diagnose")
    hooks.subscribe(events.warning_subscribers, notices.warn)
    if dtype_autofix._finder not in sys.meta_path:
        sys.meta_path.insert(0, dtype_autofix._finder)
        hooks.on_close(sys.meta_path.remove, dtype_autofix._finder)
    dtype_autofix._hand_to_engine(None)
    return hooks
