"""The environment variables."""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping
from typing import NamedTuple

MODES = ("on", "off", "all", "strict")
SESSION_VARIABLE = "DTYPE_AUTOFIX_SESSION"
"""`diagnose` and `fix` set this for their command, as KIND:FOLDER. For shadows, KIND is followed by =MAX_DRIFT."""
STEPS_VARIABLE, RUN_VARIABLE = "DTYPE_AUTOFIX_STEPS", "DTYPE_AUTOFIX_RUN"
"""They also set these: the value of `--steps`, and the number of the run."""
DEFAULT_MAX_DRIFT = 0.12
_OFF = ("off", "0", "false", "no")  # The import hook has copies of these two, since it may not import this.


class SessionRequest(NamedTuple):
    """The session that a command has asked this process to open."""

    kind: str
    """It is "diagnose" or "fix"."""
    folder: str
    """Where the process leaves its records."""
    max_drift: float | None = None
    """It is set if the values are to have shadows."""
    steps: int | None = None
    run: str = ""


class Settings(NamedTuple):
    mode: str
    disabled: frozenset[str]
    enabled: frozenset[str]
    log_folder: str | None
    session: SessionRequest | None
    mistakes: tuple[str, ...]
    """One warning for each value that was not understood."""


def read(patch_ids: Collection[str], environ: Mapping[str, str] = os.environ) -> Settings:
    mistakes = []
    written = environ.get("DTYPE_AUTOFIX", "")
    mode = written.strip().lower() or "on"
    if mode in _OFF:
        mode = "off"
    elif mode not in MODES:
        mistakes.append(f"DTYPE_AUTOFIX={written!r} is not one of {', '.join(MODES)}; using on.")
        mode = "on"

    def listed(variable: str) -> frozenset[str]:
        names = frozenset(environ.get(variable, "").lower().replace(",", " ").split())
        mistakes.extend(f"{variable}: {unknown_id(name, patch_ids)}" for name in sorted(names.difference(patch_ids)))
        return names

    disabled, enabled = listed("DTYPE_AUTOFIX_DISABLE"), listed("DTYPE_AUTOFIX_ENABLE")
    folder = environ.get("DTYPE_AUTOFIX_LOG")
    # Absolute, because the job may change directory before its first repair.
    log_folder = os.path.abspath(os.path.expanduser(folder)) if folder else None
    kind, _, records = environ.get(SESSION_VARIABLE, "").partition(":")
    kind, _, max_drift = kind.partition("=")
    session = None
    if records:
        steps, run = int(environ.get(STEPS_VARIABLE) or 0) or None, environ.get(RUN_VARIABLE, "")
        session = SessionRequest(kind, records, float(max_drift) if max_drift else None, steps, run)
    return Settings(mode, disabled, enabled, log_folder, session, tuple(mistakes))


def unknown_id(name: str, known: Collection[str]) -> str:
    import difflib

    name = name[:80]
    # A part of an id is far from it by the count of letters, and yet names it.
    nearest = difflib.get_close_matches(name, known, n=1) or [each for each in known if name[2:] and name in each]
    hint = f"Did you mean {nearest[0]}?" if nearest else "`dtype-autofix list` shows them."
    return f"no patch is called {name!r}. {hint}"
