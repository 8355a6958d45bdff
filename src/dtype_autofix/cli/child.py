"""Runs the user's command, for the commands that watch one."""

from __future__ import annotations

import os
import shlex
import subprocess
from collections.abc import Mapping

from dtype_autofix.cli import signals


class CannotRunError(Exception):
    pass


def run(command: list[str], variables: Mapping[str, str], stdout: int | None = None) -> tuple[int, list[int]]:
    """Its exit status, and the signals that this process got meanwhile."""
    try:
        child = subprocess.Popen(command, env={**os.environ, **variables}, stdout=stdout, close_fds=False)
    except OSError as error:
        raise CannotRunError(_why_not(command, error)) from None
    with signals.forwarded_to(child) as received:
        return child.wait(), received


def _why_not(command: list[str], error: OSError) -> str:
    if command[0].endswith(".py") and os.path.isfile(command[0]):
        return f"{command[0]!r} is a script, and not a command. Give the command: python {shlex.join(command)}"
    return f"cannot run {command[0]!r}: {error.strerror}."
