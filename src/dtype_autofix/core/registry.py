"""What a patch is, and which ones exist."""

from __future__ import annotations

import functools
import importlib
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from dtype_autofix.core import settings


class Advice(NamedTuple):
    """What a user is told about one fault. The README.md in the same folder is its page."""

    module: str
    """`__name__` of the folder that defines it."""
    errors: tuple[str, ...]
    """Regular expressions for the fault's messages. White space in them is ignored, and so is letter case.

    Every repetition in them has an upper bound, so that a search takes time in proportion to the text. They are
    searched for in lower case, so they hold no escape with a capital letter.
    """
    meaning: str
    by_hand: str
    left_alone: str
    """Why an error of this kind can stand although the package is on."""
    shared_errors: tuple[str, ...] = ()
    """Messages that this fault gives too, but that more often mean another."""
    raised_in: str = ""
    """A regular expression for the traceback's last frame. It settles messages that several faults share."""
    called_from: tuple[str, str] | None = None
    """A library, and its releases, that has the fault whenever it is anywhere in the traceback."""
    fixes: Mapping[str, str] = {}
    """Fixes that fit better than `by_hand`, each under a regular expression for the message and the last frame."""
    applies: Callable[[BaseException, Mapping[str, Any]], bool] | None = None
    """For a message that is not always about dtypes. It is given the error, and the tensors of its call by name."""
    keywords: str = ""
    """The words by which `explain` finds the page, besides those of its id."""

    @property
    def id(self) -> str:
        return self.module.rpartition(".")[2]

    @property
    def folder(self) -> Path:
        return Path(importlib.import_module(self.module).__path__[0])


class Patch(NamedTuple):
    summary: str
    affected: Mapping[str, str]
    """Each library that the fault needs, with its affected releases as a specifier, such as ">=2.1,<2.16"."""
    tested: Mapping[str, str]
    """The newest release of each library that the reproducer has run on."""
    targets: tuple[str, ...]
    """Modules that are handed to `fix.changes` once they have been imported."""
    fails_with: str
    """A regular expression for how reproduce.py fails without the patch."""
    advice: Advice
    opt_in: bool = False
    changes_healthy_runs: bool = False
    """Such a patch is turned on by its id alone, and not by DTYPE_AUTOFIX=all."""
    only_warns: bool = False
    links: tuple[str, ...] = ()
    parts: Mapping[str, Mapping[str, str]] = {}
    """For a patch whose repairs are needed on different releases: each one's name, and its own `affected`."""

    @property
    def id(self) -> str:
        return self.advice.id

    def is_asked_for(self, current: settings.Settings | None = None) -> bool:
        current = current or current_settings()
        return self.id in current.enabled or (current.mode == "all" and not self.changes_healthy_runs)


def patches() -> dict[str, Patch]:
    return declarations("dtype_autofix.patches", "PATCH")[0]


def broken_folders() -> dict[str, str]:
    """The error of each patch whose declaration could not be imported."""
    return declarations("dtype_autofix.patches", "PATCH")[1]


def patch_ids() -> list[str]:
    return sorted([*patches(), *broken_folders()])


@functools.cache
def current_settings() -> settings.Settings:
    """Read once, when the first watched library is imported, so a script can still set the variables above that."""
    return settings.read(patch_ids())


def problems() -> list[str]:
    broken = [f"{name} is skipped, because it could not be loaded: {why}" for name, why in broken_folders().items()]
    return [*current_settings().mistakes, *broken]


@functools.cache
def declarations(package: str, variable: str) -> tuple[dict[str, Any], dict[str, str]]:
    """The value of `variable` in each folder of `package`, and the errors of the folders that failed to give one."""
    (root,) = importlib.import_module(package).__path__
    found, errors = {}, {}
    for name in sorted(os.listdir(root)):
        if os.path.isfile(os.path.join(root, name, "__init__.py")):
            try:
                found[name] = getattr(importlib.import_module(f"{package}.{name}"), variable)
            except Exception as error:
                errors[name] = f"{type(error).__name__}: {error}"
    return found, errors
