"""Runs the user's command, for the commands that watch one."""

from __future__ import annotations

import os
import shlex
import shutil
import subprocess
from collections.abc import Mapping
from typing import Any, NamedTuple

from dtype_autofix.cli import signals
from dtype_autofix.cli.errors import UsageError
from dtype_autofix.core import settings
from dtype_autofix.recording.sinks import RecordFolder, Records


class Outcome(NamedTuple):
    status: int
    signals: list[int]
    """Those that this process got meanwhile."""
    records: Records


def command_in(words: list[str], name: str) -> list[str]:
    """The user's command, from the arguments that follow our own."""
    if not (command := words[1:] if words[:1] == ["--"] else words):
        raise UsageError(f"give the command to run, as in: dtype-autofix {name} -- python train.py")
    return command


def run(command: list[str], kind: str, variables: Mapping[str, str] = {}, **options: Any) -> Outcome:
    """Run a command, with Popen's `options`. Each of its processes opens a session of this kind as it imports torch."""
    with RecordFolder.temporary() as folder:
        environment = {**os.environ, **variables, settings.SESSION_VARIABLE: f"{kind}:{folder.path}"}
        try:
            # Windows would look beside the base Python first, and find that before the environment's.
            program = shutil.which(command[0], path=environment.get("PATH")) or command[0]
            child = subprocess.Popen([program, *command[1:]], env=environment, close_fds=False, **options)
        except OSError as error:
            raise UsageError(_why_not(command, error)) from None
        with signals.forwarded_to(child) as received:
            status = child.wait()
        return Outcome(status, received, folder.read())


def _why_not(command: list[str], error: OSError) -> str:
    if command[0].endswith(".ipynb"):
        return f"{command[0]!r} is a notebook, and not a command. `fix` does not edit a notebook's cells."
    if command[0].endswith(".py") and os.path.isfile(command[0]):
        return f"{command[0]!r} is a script, and not a command. Give the command: python {shlex.join(command)}"
    return f"cannot run {command[0]!r}: {error.strerror}."
