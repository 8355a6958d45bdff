"""The `diagnose` command: runs a program whose Python processes watch themselves, and reports what they have found."""

from __future__ import annotations

import argparse
import os
import signal
from pathlib import Path

from dtype_autofix import options
from dtype_autofix.cli import child
from dtype_autofix.cli.errors import UsageError
from dtype_autofix.core import settings
from dtype_autofix.output import text
from dtype_autofix.recording.findings import Gap, Unwatched
from dtype_autofix.reports import live, report


def run(args: argparse.Namespace) -> int:
    command, paths = child.command_in(args.command, "diagnose"), list(map(_writable, args.output))
    max_drift, variables = options.max_drift_in(args), {settings.STEPS_VARIABLE: str(args.steps or "")}
    status, _, records = child.run(command, f"diagnose={max_drift}" if max_drift else "diagnose", variables)
    if status < 0:
        records.of_type(Unwatched).append(Unwatched(Gap.KILLED))
    result = report.Report(max_drift)
    result.complete(records, live.identity_of_stderr())
    for line in result.summary():
        text.say(line)
    for path in paths:
        result.save(path)
    if status < 0:  # A signal has ended the command, so it ends this process too.
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    return status or int(args.check and bool(result.findings or not result.was_watched))


def _writable(name: str) -> Path:
    """Try the report's path before a long run, and leave it as it was."""
    try:
        path = report.checked_path(name)
        existed = os.path.lexists(path)
        path.open("a").close()
    except ValueError as error:
        raise UsageError(str(error)) from None
    except OSError as error:
        raise UsageError(f"cannot write the report to {name}: {error.strerror}.") from None
    if not existed:
        path.unlink()
    return path
