"""The `fix` command: runs a program, and prints or writes the edits that its repairs stand for."""

from __future__ import annotations

import argparse
import functools
import itertools
import os
import secrets
import signal
import sys
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

from dtype_autofix.cli import child
from dtype_autofix.cli.errors import UsageError
from dtype_autofix.core import registry, settings
from dtype_autofix.fix import launch
from dtype_autofix.fix.files import SourceFiles
from dtype_autofix.fix.records import FaultId
from dtype_autofix.fix.reruns import CannotRerunError, Reruns
from dtype_autofix.fix.rounds import Rounds
from dtype_autofix.fix.runs import RecordedRun
from dtype_autofix.fix.snapshot import TooManyFilesError
from dtype_autofix.output import text
from dtype_autofix.recording.sinks import Records
from dtype_autofix.reports import fix_messages

_STOPPING = [each for each in signal.Signals if each.name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT")]


def run(args: argparse.Namespace) -> int:
    command, files = child.command_in(args.command, "fix"), SourceFiles(Path.cwd())
    start = functools.partial(_start, secrets.randbits(32), args.steps, itertools.count(1))
    for number in _STOPPING:  # So that the copy is removed.
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, signal.default_int_handler)

    def run_in_place() -> Rounds:
        return Rounds(RecordedRun(*start(command, {})), files, lambda event: _say(fix_messages.for_progress(event)))

    if not args.write:
        return _end_unverified(run_in_place(), files)
    try:
        with Reruns.prepared(command, files.folder, start) as reruns:
            _say(fix_messages.STARTING)
            rounds = run_in_place()
            is_verified = rounds.run.is_complete and _verify(rounds, reruns)
    except TooManyFilesError:
        raise UsageError(fix_messages.TOO_MANY_FILES) from None
    if not (is_verified and _write(files)):
        return _end_unverified(rounds, files) or 1
    _print_diff(files, files.changed(), fix_messages.EDITED)
    return _summarize(rounds, files)


def _start(
    seed: int,
    steps: int | None,
    runs: Iterator[int],
    command: list[str],
    variables: Mapping[str, str],
    folder: str | None = None,
    stdin: int | None = None,
) -> tuple[Records, int, bool]:
    variables = {
        **variables,
        "DTYPE_AUTOFIX": "all" if registry.current_settings().mode == "all" else "on",
        "PYTHONHASHSEED": os.environ.get("PYTHONHASHSEED", str(seed)),
        launch.SEED: str(seed),
        settings.STEPS_VARIABLE: str(steps or ""),
        settings.RUN_VARIABLE: str(next(runs)),
    }
    status, received, records = child.run(
        command, "fix", variables, cwd=folder, stdin=stdin, stdout=sys.stderr.fileno()
    )
    return records, status, any(number in _STOPPING for number in received)


def _verify(rounds: Rounds, reruns: Reruns) -> bool:
    """Return whether the reruns have come to their end."""
    try:
        rounds.verify(reruns.run)
    except KeyboardInterrupt:
        _say(fix_messages.INTERRUPTED)
    except CannotRerunError as error:
        _say(fix_messages.for_a_hindrance(error))
    else:
        return True
    return False


def _write(files: SourceFiles) -> bool:
    try:
        return files.write()
    except OSError as error:
        _say(fix_messages.for_a_failed_write(error))
        return False


def _end_unverified(rounds: Rounds, files: SourceFiles) -> int:
    choices, edited = rounds.plan_edits()
    texts = {**files.changed(), **{path: each.text for path, each in edited.items()}}
    _print_diff(files, texts, fix_messages.NOT_WRITTEN)
    return _summarize(rounds, files, choices, has_a_diff=bool(texts))


def _print_diff(files: SourceFiles, texts: Mapping[Path, bytes], message: str) -> None:
    if texts:
        sys.stdout.buffer.write(files.diff(texts))
        sys.stdout.buffer.flush()
        _say(message.format(", ".join(sorted(str(path.relative_to(files.folder)) for path in texts))))


def _summarize(
    rounds: Rounds, files: SourceFiles, in_the_diff: Collection[FaultId] = (), has_a_diff: bool = False
) -> int:
    """Print what is left, and return the exit status."""
    last = rounds.run
    for line in fix_messages.what_is_left(rounds, files, in_the_diff):
        _say(line)
    if has_a_diff or last.error or last.faults or rounds.faults_not_reached or not last.is_complete:
        return 1
    _say(fix_messages.for_success(last, is_edited=bool(files.changed())))
    return 0


def _say(line: str) -> None:
    text.say(text.for_terminal(f"fix: {line}"))
