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

from dtype_autofix import options
from dtype_autofix.cli import child
from dtype_autofix.cli.errors import UsageError
from dtype_autofix.core import registry, settings
from dtype_autofix.fix import launch
from dtype_autofix.fix.files import SourceFiles
from dtype_autofix.fix.precision import search
from dtype_autofix.fix.records import FaultId
from dtype_autofix.fix.reruns import CannotRerunError, Reruns
from dtype_autofix.fix.rounds import MOST_RUNS, Rounds
from dtype_autofix.fix.runs import RecordedRun
from dtype_autofix.fix.snapshot import TooManyFilesError
from dtype_autofix.output import text
from dtype_autofix.recording.sinks import Records
from dtype_autofix.reports import fix_messages, precision_messages

_STOPPING = [each for each in signal.Signals if each.name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT")]


def run(args: argparse.Namespace) -> int:
    command, files, max_drift = (
        child.command_in(args.command, "fix"),
        SourceFiles(Path.cwd()),
        options.max_drift_in(args),
    )
    kind, most_runs = (f"fix={max_drift}", search.MOST_RUNS) if max_drift else ("fix", MOST_RUNS)
    start = functools.partial(_start, kind, secrets.randbits(32), args.steps, itertools.count(1))
    for number in _STOPPING:  # So that the copy is removed.
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, signal.default_int_handler)

    def run_in_place() -> Rounds:
        first = RecordedRun(*start(command, {}))
        return Rounds(first, files, lambda event: _say(fix_messages.for_progress(event)), most_runs)

    if not (args.write or max_drift):
        return _summarize(rounds := run_in_place(), _print_the_plan(rounds), is_clean=True)
    try:
        with Reruns.prepared(command, files.folder, start) as reruns:
            _say(fix_messages.STARTING.format(most_runs - 1))
            first = (rounds := run_in_place()).source
            verifier = search.Search(rounds, max_drift, _say_why_dropped) if max_drift else rounds
            is_verified = rounds.run.is_complete and _verify(verifier, reruns)
    except TooManyFilesError:
        raise UsageError(fix_messages.TOO_MANY_FILES) from None
    is_applied = is_verified and args.write and _write(files)
    if is_verified:
        _print_diff(
            files, files.changed(), fix_messages.EDITED if is_applied else fix_messages.VERIFIED_BUT_NOT_WRITTEN
        )
    in_the_diff = {} if is_verified else _print_the_plan(rounds)
    is_clean = is_applied or (is_verified and not files.changed())
    if max_drift:
        for line in precision_messages.summary(first, rounds.source, max_drift, not rounds.has_runs_left):
            _say(line)
        is_clean &= not precision_messages.findings_left(precision_messages.report_of(rounds.source, max_drift))
    return _summarize(rounds, in_the_diff, is_clean, bool(max_drift))


def _start(
    kind: str,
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
    status, received, records = child.run(command, kind, variables, cwd=folder, stdin=stdin, stdout=sys.stderr.fileno())
    return records, status, any(number in _STOPPING for number in received)


def _verify(verifier: Rounds | search.Search, reruns: Reruns) -> bool:
    """Return whether the reruns have come to their end."""
    try:
        verifier.verify(reruns.run)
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


def _print_the_plan(rounds: Rounds) -> Collection[FaultId]:
    """Print the diff with the edits that are yet to be verified, and return their faults."""
    choices, edited = rounds.plan_edits()
    texts = {**rounds.files.changed(), **{path: each.text for path, each in edited.items()}}
    _print_diff(rounds.files, texts, fix_messages.NOT_WRITTEN)
    return choices


def _print_diff(files: SourceFiles, texts: Mapping[Path, bytes], message: str) -> None:
    if texts:
        sys.stdout.buffer.write(files.diff(texts))
        sys.stdout.buffer.flush()
        _say(message.format(", ".join(sorted(str(path.relative_to(files.folder)) for path in texts))))


def _summarize(rounds: Rounds, in_the_diff: Collection[FaultId], is_clean: bool, has_shadows: bool = False) -> int:
    """Print what is left, and return the exit status. `is_clean` is false if the caller has seen something left."""
    last = rounds.run
    for line in fix_messages.what_is_left(rounds, rounds.files, in_the_diff):
        _say(line)
    if last.error or last.faults or rounds.source.faults_not_reached or not (last.is_complete and is_clean):
        return 1
    _say(fix_messages.for_success(last, bool(rounds.files.changed()), has_shadows))
    return 0


def _say_why_dropped(event: search.EditDropped) -> None:
    _say(precision_messages.for_a_dropped_edit(event))


def _say(line: str) -> None:
    text.say(text.for_terminal(f"fix: {line}"))
