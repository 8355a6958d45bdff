"""Runs the user's command, for the commands that watch one."""

from __future__ import annotations

import contextlib
import json
import os
import shlex
import subprocess
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from dtype_autofix.cli import signals

WHY_NOTHING_WAS_WATCHED = (
    "because no process imported torch with this package started. If the command uses another Python, install "
    "dtype-autofix there too."
)


class Outcome(NamedTuple):
    status: int
    signals: list[int]
    """Those that this process got meanwhile."""
    records: list[dict[str, Any]]


class CannotRunError(Exception):
    pass


def run(command: list[str], path_variable: str, variables: Mapping[str, str], stdout: int | None = None) -> Outcome:
    """The command's processes append their records to the file that `path_variable` names."""
    with tempfile.TemporaryDirectory(prefix="dtype-autofix-") as folder:
        (path := Path(folder, "records")).touch()
        environment = {**os.environ, **variables, path_variable: str(path)}
        try:
            child = subprocess.Popen(command, env=environment, stdout=stdout, close_fds=False)
        except OSError as error:
            raise CannotRunError(_why_not(command, error)) from None
        with signals.forwarded_to(child) as received:
            status = child.wait()
        return Outcome(status, received, _records_in(path))


def _records_in(path: Path) -> list[dict[str, Any]]:
    records = []
    for line in path.read_bytes().splitlines():
        with contextlib.suppress(ValueError):  # A process that was killed may have left half a line.
            records.append(json.loads(line))
    return records


def _why_not(command: list[str], error: OSError) -> str:
    if command[0].endswith(".py") and os.path.isfile(command[0]):
        return f"{command[0]!r} is a script, and not a command. Give the command: python {shlex.join(command)}"
    return f"cannot run {command[0]!r}: {error.strerror}."
