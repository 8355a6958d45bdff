"""Parses the arguments, and runs the command that they name. Each command is the `run` of a module."""

from __future__ import annotations

import argparse
import importlib
import io
import os
import sys
from collections.abc import Sequence
from pathlib import Path

import importlib_metadata

from dtype_autofix import options
from dtype_autofix.cli.errors import UsageError
from dtype_autofix.core import events, registry
from dtype_autofix.output import notices
from dtype_autofix.output.text import printable


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    args = parser.parse_args(argv)
    for problem in registry.problems():
        notices.warn(problem)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        status = importlib.import_module(f"dtype_autofix.cli.{args.module}").run(args)
        print(end="", flush=True)
    except BrokenPipeError:  # The reader has had enough, as `head` does. Python would try to flush again at exit.
        for descriptor in 1, 2:
            os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
        return int(args.module == "verify")
    except KeyboardInterrupt:
        return 130
    except (UsageError, OSError) as error:
        parser.exit(2, f"{events.PREFIX} {printable(str(error))}\n")
    return status


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="dtype-autofix", description="Repairs dtype faults in torch programs.")
    parser.add_argument(
        "--version", action="version", version=f"%(prog)s {importlib_metadata.version('dtype-autofix')}"
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, module: str, summary: str, has_table: bool = True) -> argparse.ArgumentParser:
        subparser = commands.add_parser(name, help=summary, description=summary)
        subparser.set_defaults(module=module)
        if has_table:
            subparser.add_argument("--json", action="store_true", help="print JSON")
        return subparser

    command("list", "list_patches", "show every patch and whether it is active here")
    command("explain", "explain", "show the page for a patch or an error", has_table=False).add_argument(
        "text", nargs="*", metavar="ID_OR_ERROR", help="or a keyword; default: a traceback on standard input"
    )
    command("verify", "verify", "run the reproducers with the package off, then on").add_argument(
        "ids", nargs="*", metavar="ID", help="default: every patch that applies here"
    )
    command("report", "report", "merge repair logs into the lines to fix by hand").add_argument(
        "folder", type=Path, metavar="DIR", help="the folder that DTYPE_AUTOFIX_LOG named"
    )
    watch = command("diagnose", "diagnose", "run a command, and find where a number goes wrong", has_table=False)
    options.add_precision(watch, "also measure how far the numbers are from float32")
    options.add_steps(watch)
    watch.add_argument(
        "--output", action="append", default=[], metavar="FILE", help="also write the report to a .html or .json file"
    )
    watch.add_argument("--check", action="store_true", help="end with status 1 on a finding, or if nothing was watched")
    watch.add_argument("command", nargs=argparse.REMAINDER, metavar="-- COMMAND", help="such as: -- python train.py")
    fix = command("fix", "fix", "run a command, and write its repairs into the source as a diff", has_table=False)
    fix.add_argument("--write", action="store_true", help="verify the edits in a copy of the folder, and apply them")
    options.add_precision(fix, "also mend NaN, overflow and lost precision, which raise no error")
    options.add_steps(fix)
    fix.add_argument("command", nargs=argparse.REMAINDER, metavar="-- COMMAND", help="such as: -- python train.py")
    return parser
