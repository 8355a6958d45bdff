"""The `fix` command: runs a program, and prints or writes the edits that its repairs stand for."""

from __future__ import annotations

import functools
import os
import signal
import sys
from collections.abc import Collection
from pathlib import Path

from dtype_autofix.cli import child
from dtype_autofix.core import registry, settings
from dtype_autofix.fix import proof
from dtype_autofix.fix.runs import Name, Run
from dtype_autofix.fix.sources import Sources
from dtype_autofix.output import text

_STOPPING = [each for each in signal.Signals if each.name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT")]


def run(command: list[str], writes: bool) -> int:
    for number in _STOPPING:  # So that unproven edits are taken back.
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, signal.default_int_handler)
    if writes:
        _say(f"runs the command at most {proof.MOST_RUNS} times, and edits .py files under this folder in between.")
    sources, run_once = Sources(Path.cwd()), functools.partial(_run_once, command)
    first = run_once()
    if not writes or first.was_interrupted:
        return _preview(first, sources)
    attempt = proof.Proof(first, sources, _say)
    try:
        attempt.carry_out(run_once)
    except KeyboardInterrupt:
        _say("was interrupted, and has taken back the edits that were not yet proven.")
    except OSError as error:
        _say(f"could not write, and has taken back the edits that were not yet proven: {error}")
    sources.look_for_changes()
    changed = {path: each for path, each in sources.texts.items() if each != sources.originals[path]}
    _print(sources.diff(changed))
    if changed:
        _say(f"has edited {_names_of(changed, sources)}.")
    return _summarize(attempt.run, sources, mended=())


def _run_once(command: list[str]) -> Run:
    variables = {
        "DTYPE_AUTOFIX": "all" if registry.current_settings().mode == "all" else "on",
        "PYTHONHASHSEED": os.environ.get("PYTHONHASHSEED", "0"),
        # Bytecode is checked by size and second, so it could outlive an edit.
        "PYTHONDONTWRITEBYTECODE": "1",
        # A graph has no source to edit. The two names are those of old and new releases.
        "TORCHDYNAMO_DISABLE": "1",
        "TORCH_COMPILE_DISABLE": "1",
    }
    status, received, records = child.run(command, settings.FIX_VARIABLE, variables, stdout=sys.stderr.fileno())
    return Run(records, status, was_interrupted=any(number in _STOPPING for number in received))


def _preview(first: Run, sources: Sources) -> int:
    choices, texts = proof.planned(first, sources, {})
    _print(sources.diff({path: each for path, (each, _) in texts.items()}))
    if texts:
        _say(f"has a diff for {_names_of(texts, sources)}. It is unproven: --write applies it and runs again.")
    return _summarize(first, sources, mended=choices)


def _summarize(last: Run, sources: Sources, mended: Collection[Name]) -> int:
    for path, reason in sources.left_alone.items():
        _say(f"has left {path} alone: {reason}.")
    # One line serves a patch at one of the user's lines, as a notice does.
    left = {(*name[:2], name[5]): fault.text for name, fault in reversed(last.faults.items()) if name not in mended}
    for notice in reversed(left.values()):
        _say(f"leaves this to be repaired at run time: {notice}")
    for warning in dict.fromkeys(record["text"] for record in last.by_kind["warning"]):
        _say(f"has no edit for the warning of {warning}")
    if last.was_interrupted:
        _say("was interrupted, so it has seen only a part of the program, and has changed no file.")
    elif last.error:
        _say(f"saw an error end the run, or one of its threads, and has not seen the code after it: {last.error}")
    elif not last.by_kind["watched"]:
        _say(f"watched nothing, {child.WHY_NOTHING_WAS_WATCHED}")
        return 0
    elif not last.faults and not sources.were_changed_by_others:
        _say("saw the source, as it now stands, run to its end with no repair. That does not prove the model right.")
        return 0
    return 1


def _names_of(paths: Collection[Path], sources: Sources) -> str:
    return ", ".join(sorted(str(path.relative_to(sources.folder)) for path in paths))


def _print(diff: bytes) -> None:
    sys.stdout.buffer.write(diff)
    sys.stdout.buffer.flush()


def _say(line: str) -> None:
    text.say(text.printable(f"fix {line}"))
