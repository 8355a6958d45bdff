"""The `fix` command: runs a program, and prints or writes the edits that its repairs stand for."""

from __future__ import annotations

import argparse
import functools
import os
import signal
import sys
from collections.abc import Collection, Mapping
from pathlib import Path

from dtype_autofix.cli import child
from dtype_autofix.core import registry
from dtype_autofix.fix import rounds
from dtype_autofix.fix.files import SourceFiles
from dtype_autofix.fix.records import FaultId
from dtype_autofix.fix.runs import RecordedRun
from dtype_autofix.output import text
from dtype_autofix.reports import fix_messages

_STOPPING = [each for each in signal.Signals if each.name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT")]


def run(args: argparse.Namespace) -> int:
    run_once = functools.partial(_run_once, child.command_in(args.command, "fix"))
    for number in _STOPPING:  # So that unverified edits are reverted.
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, signal.default_int_handler)
    if args.write:
        _say(fix_messages.STARTING)
    files = SourceFiles(Path.cwd())
    first = run_once()
    if not args.write or first.was_interrupted:
        choices, edited = rounds.plan_edits(first, files, {})
        _print_diff(files, {path: each.text for path, each in edited.items()}, is_applied=False)
        return _summarize(first, files, in_the_diff=choices)
    attempt = rounds.Rounds(first, files, lambda event: _say(fix_messages.for_progress(event)))
    try:
        attempt.edit_and_verify(run_once)
    except KeyboardInterrupt:
        _say(fix_messages.INTERRUPTED)
    except OSError as error:
        _say(fix_messages.for_a_failed_write(error))
    files.look_for_changes()
    _print_diff(files, files.changed(), is_applied=True)
    return _summarize(attempt.run, files)


def _run_once(command: list[str]) -> RecordedRun:
    variables = {
        "DTYPE_AUTOFIX": "all" if registry.current_settings().mode == "all" else "on",
        "PYTHONHASHSEED": os.environ.get("PYTHONHASHSEED", "0"),
        # Bytecode is checked by size and second, so it could outlive an edit.
        "PYTHONDONTWRITEBYTECODE": "1",
        # A graph has no source to edit. The two names are those of old and new releases.
        "TORCHDYNAMO_DISABLE": "1",
        "TORCH_COMPILE_DISABLE": "1",
    }
    status, received, records = child.run(command, "fix", variables, stdout=sys.stderr.fileno())
    return RecordedRun(records, status, was_interrupted=any(number in _STOPPING for number in received))


def _print_diff(files: SourceFiles, texts: Mapping[Path, bytes], is_applied: bool) -> None:
    if texts:
        sys.stdout.buffer.write(files.diff(texts))
        sys.stdout.buffer.flush()
        _say(fix_messages.for_a_diff(texts, files.folder, is_applied))


def _summarize(last: RecordedRun, files: SourceFiles, in_the_diff: Collection[FaultId] = ()) -> int:
    """Print what is left, and return the exit status."""
    for line in fix_messages.summary(last, files, in_the_diff):
        _say(line)
    return int(bool(last.was_interrupted or last.error or last.faults or files.were_changed_by_others))


def _say(line: str) -> None:
    text.say(text.for_terminal(f"fix: {line}"))
