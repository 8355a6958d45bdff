"""What a patch is, and which ones exist."""

from __future__ import annotations

import functools
import importlib
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

from dtype_autofix import settings


@dataclass(frozen=True)
class Advice:
    """What a user is told about one fault. The README.md in the same folder is its page."""

    module: str
    """`__name__` of the folder that defines it."""
    errors: tuple[str, ...]
    """Regular expressions for the fault's messages. White space in them is ignored, and so is letter case."""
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

    @property
    def id(self) -> str:
        return self.module.rpartition(".")[2]

    @property
    def folder(self) -> Path:
        return Path(importlib.import_module(self.module).__path__[0])


@dataclass(frozen=True)
class Patch:
    summary: str
    affected: Mapping[str, str]
    """Each library that the fault needs, with its affected releases as a version specifier."""
    tested: Mapping[str, str]
    """The newest release of each library that the reproducer has run on."""
    targets: tuple[str, ...]
    """Modules that are handed to `fix.changes` once they have been imported."""
    fails_with: str
    """A regular expression for how reproduce.py fails without the patch."""
    advice: Advice
    opt_in: bool = False
    links: tuple[str, ...] = ()

    @property
    def id(self) -> str:
        return self.advice.id


@functools.cache
def patches() -> dict[str, Patch]:
    return {module.PATCH.id: module.PATCH for module in _folders("dtype_autofix.patches")}


@functools.cache
def all_advice() -> dict[str, Advice]:
    topics = [module.ADVICE for module in _folders("dtype_autofix.topics")]
    return {advice.id: advice for advice in [*(patch.advice for patch in patches().values()), *topics]}


@functools.cache
def current_settings() -> settings.Settings:
    """Read once, when the first watched library is imported, so a script can still set the variables above that."""
    return settings.read(patches())


def _folders(package: str) -> list[ModuleType]:
    (root,) = importlib.import_module(package).__path__
    names = sorted(name for name in os.listdir(root) if os.path.isfile(os.path.join(root, name, "__init__.py")))
    return [importlib.import_module(f"{package}.{name}") for name in names]
