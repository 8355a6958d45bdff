"""Records how a watched process ends. One that has begun and has no end has died."""

from __future__ import annotations

import functools
import multiprocessing
import os
import subprocess
import sys
import threading
import time
import traceback

from dtype_autofix.core.callsites import CallSite
from dtype_autofix.fix.records import ProcessEnded, ProcessStarted, UncaughtError
from dtype_autofix.intercept.calls import BEFORE, Call
from dtype_autofix.recording.session import Session
from dtype_autofix.recording.sinks import Recorder


class Lifetime:
    def __init__(self, session: Session, recorder: Recorder) -> None:
        self._recorder = recorder
        self.begin()
        session.on_close(self._end)
        session.on_error(self._record_error)
        # A fork counts from its first call of torch, since many only go on to start another program.
        session.on_fork(functools.partial(setattr, self, "is_a_new_fork", True))
        session.add(os, "_exit", BEFORE, self._before_an_exit)
        for kind in multiprocessing.process.BaseProcess, subprocess.Popen:
            session.add(kind, "terminate", BEFORE, self._before_a_termination)

    def begin(self) -> None:
        self.is_a_new_fork = False
        self._recorder.write(ProcessStarted(os.getpid()))

    def _end(self) -> None:
        if multiprocessing.parent_process() and (error := sys.exc_info()[1]):  # It is printed after the clean-up.
            self._record_error(error)
        daemons = [each.pid for each in multiprocessing.active_children() if each.daemon]  # Python ends them next.
        for pid in filter(None, [os.getpid(), *daemons]):
            self._recorder.write(ProcessEnded(pid))

    def _before_an_exit(self, call: Call) -> None:
        if call.args == (0,):
            self._end()

    def _before_a_termination(self, call: Call) -> None:
        """A pool and a DataLoader end their workers in this way."""
        child = call.args[0]
        if (child.poll() if isinstance(child, subprocess.Popen) else child.exitcode) is None:
            self._recorder.write(ProcessEnded(child.pid))

    def _record_error(self, error: BaseException) -> None:
        if isinstance(error, SystemExit):
            return
        lines = [line.strip() for line in str(error).splitlines() if line.strip()] or [""]
        # The error of a worker comes with its traceback as the message.
        summary = lines[-1] if "Traceback (most" in str(error) else f"{type(error).__name__}: {lines[0]}"
        frames = traceback.walk_tb(error.__traceback__)
        sites = tuple(CallSite(os.path.abspath(frame.f_code.co_filename), line) for frame, line in frames)
        may_be_handled = threading.current_thread() is threading.main_thread() and "_pytest" in sys.modules
        self._recorder.write(UncaughtError(summary[:300], sites, time.time(), may_be_handled))
