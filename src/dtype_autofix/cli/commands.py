"""The arguments of each command, and what it prints."""

from __future__ import annotations

import argparse
import dataclasses
import functools
import io
import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import importlib_metadata

import dtype_autofix
from dtype_autofix.advice import matching, pages
from dtype_autofix.cli import child, diagnose, report, verify
from dtype_autofix.core import events, gates, registry, settings
from dtype_autofix.output import notices
from dtype_autofix.output.text import printable, wrapped

MAX_PASTED_BYTES = 8 * 2**20


class UsageError(Exception):
    pass


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    args = parser.parse_args(argv)
    for problem in registry.problems():
        notices.warn(problem)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        status = args.run(args)
        print(end="", flush=True)
    except BrokenPipeError:  # The reader has had enough, as `head` does. Python would try to flush again at exit.
        for descriptor in 1, 2:
            os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
        return int(args.run is _verify)
    except KeyboardInterrupt:
        return 130
    except (UsageError, child.CannotRunError, report.TooLargeError, OSError) as error:
        parser.exit(2, f"{events.PREFIX} {printable(str(error))}\n")
    return status


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="dtype-autofix", description="Repairs dtype faults in torch programs.")
    parser.add_argument(
        "--version", action="version", version=f"%(prog)s {importlib_metadata.version('dtype-autofix')}"
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, run: Any, summary: str, has_table: bool = True) -> argparse.ArgumentParser:
        subparser = commands.add_parser(name, help=summary, description=summary)
        subparser.set_defaults(run=run)
        if has_table:
            subparser.add_argument("--json", action="store_true", help="print JSON")
        return subparser

    command("list", _list, "show every patch and whether it is active here")
    command("explain", _explain, "show the page for a patch or an error", has_table=False).add_argument(
        "text", nargs="*", metavar="ID_OR_ERROR", help="or a keyword; default: a traceback on standard input"
    )
    command("verify", _verify, "run the reproducers with the package off, then on").add_argument(
        "ids", nargs="*", metavar="ID", help="default: every patch that applies here"
    )
    command("report", _report, "merge repair logs into the lines to fix by hand").add_argument(
        "folder", type=Path, metavar="DIR", help="the folder that DTYPE_AUTOFIX_LOG named"
    )
    watch = command("diagnose", _diagnose, "run a command, and find where a number goes wrong", has_table=False)
    watch.add_argument("--precision", action="store_true", help="also measure how far the numbers are from float32")
    watch.add_argument("command", nargs=argparse.REMAINDER, metavar="-- COMMAND", help="such as: -- python train.py")
    fix = command("fix", _fix, "run a command, and write its repairs into the source as a diff", has_table=False)
    fix.add_argument("--write", action="store_true", help="apply the edits, and prove them by running again")
    fix.add_argument("command", nargs=argparse.REMAINDER, metavar="-- COMMAND", help="such as: -- python train.py")
    return parser


def _list(args: argparse.Namespace) -> int:
    current, hook_ran = registry.current_settings(), dtype_autofix._install_was_called
    rows: list[dict[str, Any]] = []
    for patch in registry.patches().values():
        gate = gates.gate(patch, current)
        rows.append(
            {
                "id": patch.id,
                "summary": patch.summary,
                "active": gate.is_open,
                **gate._asdict(),
                "opt_in": patch.opt_in,
                "affected": {library: str(releases) for library, releases in patch.affected.items()},
                "tested": patch.tested,
                "newer_than_tested": gates.untested_libraries(patch),
                "unaffected_parts": [part for part in patch.parts if not gates.part_applies(patch, part)],
            }
        )
    if args.json:
        print(json.dumps({"mode": current.mode, "startup_hook_ran": hook_ran, "patches": rows}, indent=2))
        return 0
    if hook_ran:
        hook = "Programs that run on this Python load the package as they start, and get the active patches."
    else:
        hook = "The start-up hook did not run, so a program on this Python has to call dtype_autofix.install()."
    print(wrapped(f"Mode: {current.mode}. {hook}"), end="\n\n")
    for row in rows:
        opted_in = " (opt-in)" if row["opt_in"] and row["state"] != "opt-in" else ""
        print(wrapped(f"{row['id']:<27} {row['state']}{opted_in}: {row['reason']}"))
        print(wrapped(row["summary"], "    "))
        if row["active"] and row["unaffected_parts"]:
            print(wrapped(f"Not needed here: {'; '.join(row['unaffected_parts'])}.", "    "))
        for library in row["newer_than_tested"]:
            print(wrapped(f"! {library} is newer than any tested ({row['tested'][library]}): run verify.", "    "))
    print("\nTurn on an opt-in patch with DTYPE_AUTOFIX_ENABLE=ID.")
    return 0


def _explain(args: argparse.Namespace) -> int:
    text = " ".join(args.text) if args.text not in ([], ["-"]) else _standard_input(is_asked_for=bool(args.text))
    known, word = pages.all_advice(), text.strip().lower()
    found = [known[word]] if word in known else matching.find(text) or matching.by_keywords(text)
    if not found:
        is_an_id = len(word) < 80 and len(word.split()) == 1
        why = settings.unknown_id(word, known) if is_an_id else "no known dtype error matches this text."
        print(events.PREFIX, why, file=sys.stderr)
        return 1
    advice, *others = found
    print((advice.folder / "README.md").read_text(encoding="utf-8"))
    if patch := registry.patches().get(advice.id):
        print("Affects:", ", ".join(f"{library}{releases}" for library, releases in patch.affected.items()))
        print(*(f"Reported: {link}\n" for link in patch.links), sep="")
        example = (advice.folder / "reproduce.py").read_text(encoding="utf-8")
        print(f"## Example\n\n```python\n{example}```")
    if others:
        print("\n" + wrapped(f"It can also mean: {', '.join(other.id for other in others)}"))
    return 0


def _standard_input(is_asked_for: bool) -> str:
    if sys.stdin is None or (sys.stdin.isatty() and not is_asked_for):
        raise UsageError("give a patch id or an error message, or pipe a traceback in.")
    pasted = sys.stdin.buffer.read(MAX_PASTED_BYTES + 1)
    if len(pasted) > MAX_PASTED_BYTES:
        raise UsageError(f"the text is over {MAX_PASTED_BYTES >> 20} MiB. Pipe in its end, as `tail -n 500` gives it.")
    return pasted.decode(errors="replace")


def _verify(args: argparse.Namespace) -> int:
    patches = registry.patches()
    for name in args.ids:
        if name not in patches:
            raise UsageError(settings.unknown_id(name, patches))
    current = registry.current_settings()
    if current.mode == "off":  # Trying the package before turning it on is what this command is for.
        current = current._replace(mode="on")
    ids = args.ids or [patch.id for patch in patches.values() if gates.gate(patch, current).is_open]
    if not ids:
        print("No patch applies here. `dtype-autofix list` says why.", file=sys.stderr)
    results = []
    for number, name in enumerate(ids, 1):
        progress = functools.partial(print, f"[{number}/{len(ids)}] {name}: running with the package", file=sys.stderr)
        results.append(result := verify.verify(patches[name], progress))
        if not args.json:
            print(f"{result.id}: {result.verdict}", flush=True)
            for mode, error in ("off", result.error_when_off), ("on", result.error_when_on):
                if error:
                    print(wrapped(f"{mode}: {error}", "    "), flush=True)
    if args.json:
        print(json.dumps({"results": [dataclasses.asdict(result) for result in results]}, indent=2))
    return int(any(result.verdict in verify.FAILING_VERDICTS for result in results))


def _diagnose(args: argparse.Namespace) -> int:
    return diagnose.run(_command_in(args, "diagnose"), args.precision)


def _fix(args: argparse.Namespace) -> int:
    from dtype_autofix.cli import fix

    return fix.run(_command_in(args, "fix"), args.write)


def _command_in(args: argparse.Namespace, name: str) -> list[str]:
    command = args.command[1:] if args.command[:1] == ["--"] else args.command
    if not command:
        raise UsageError(f"give the command to run, as in: dtype-autofix {name} -- python train.py")
    return command


def _report(args: argparse.Namespace) -> int:
    if not args.folder.is_dir():
        raise UsageError(f"{args.folder} is not a folder. A job makes it at its first repair.")
    merged = report.merge(args.folder)
    for problem in merged.unreadable:
        print(events.PREFIX, "skipped", printable(problem), file=sys.stderr)
    if others := merged.unreadable_count - len(merged.unreadable):
        print(events.PREFIX, f"skipped {others:,} more unreadable lines or files", file=sys.stderr)
    fields = {"lines": merged.lines, "unreadable": merged.unreadable, **({"more_unreadable": others} if others else {})}
    print(json.dumps(fields, indent=2) if args.json else report.table(merged))
    return 0
