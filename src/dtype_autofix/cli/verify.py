"""Runs a patch's reproducer with the package off and then on, in this environment."""

from __future__ import annotations

import argparse
import dataclasses
import functools
import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from dtype_autofix.cli.errors import UsageError
from dtype_autofix.core import events, gates, registry, settings
from dtype_autofix.core.registry import Patch
from dtype_autofix.output.text import wrapped

TIMEOUT_S = 400
FAILING_VERDICTS = ("not repaired", "harmed")


class Run(NamedTuple):
    passed: bool
    stderr: str

    @property
    def error(self) -> str | None:
        if self.passed:
            return None
        lines = self.stderr.strip().splitlines() or ["it ended without a message"]
        errors = [line for line in lines if re.match(r"(\[rank\d+\]: )?[\w.]*(Error|Exception)\b", line)]
        return (errors or lines)[-1]


@dataclass(frozen=True)
class Verification:
    id: str
    verdict: str
    error_when_off: str | None
    error_when_on: str | None


def verify(patch: Patch, progress: Callable[[str], None] = lambda mode: None) -> Verification:
    progress("off")
    off = run_reproducer(patch, "off")
    progress("on")
    on = run_reproducer(patch, "on")
    return Verification(patch.id, verdict(patch, off, on), off.error, on.error)


def verdict(patch: Patch, off: Run, on: Run) -> str:
    if off.passed:
        return "not needed" if on.passed else "harmed"
    if not re.search(patch.fails_with, off.error or ""):
        return "inconclusive"
    if not (on.passed and f"{events.PREFIX} {patch.id}" in on.stderr):
        return "not repaired"
    return "warned" if patch.only_warns else "repaired"


def run_reproducer(patch: Patch, mode: str) -> Run:
    # A file and not a pipe, which a hung worker would keep open after the time limit.
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+", errors="replace") as stderr:
        environment = {
            **os.environ,
            "DTYPE_AUTOFIX": mode,
            "DTYPE_AUTOFIX_ENABLE": patch.id,
            "DTYPE_AUTOFIX_LOG": "",
            "HF_HUB_OFFLINE": "1",
            "PYTHONOPTIMIZE": "",  # The reproducers check with assert.
            "PYTHON_COLORS": "0",
            "PYTHONPATH": os.pathsep.join(map(os.path.abspath, _python_path())),
        }
        command = [sys.executable, str(patch.advice.folder / "reproduce.py")]
        try:
            streams: Any = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL, "stderr": stderr}
            done = subprocess.run(command, env=environment, cwd=folder, timeout=TIMEOUT_S, **streams)
        except subprocess.TimeoutExpired:
            return Run(False, f"it did not end in {TIMEOUT_S} s")
        stderr.seek(0)
        return Run(done.returncode == 0, stderr.read())


def _python_path() -> list[str]:
    return [entry for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry]


def run(args: argparse.Namespace) -> int:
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
        results.append(result := verify(patches[name], progress))
        if not args.json:
            print(f"{result.id}: {result.verdict}", flush=True)
            for mode, error in ("off", result.error_when_off), ("on", result.error_when_on):
                if error:
                    print(wrapped(f"{mode}: {error}", "    "), flush=True)
    if args.json:
        print(json.dumps({"results": [dataclasses.asdict(result) for result in results]}, indent=2))
    return int(any(result.verdict in FAILING_VERDICTS for result in results))
