"""Whether a patch applies here, from the settings and the installed versions. Imports no watched library."""

from __future__ import annotations

import contextlib
import functools
import importlib.metadata
import importlib.util
import sys
from typing import NamedTuple

from packaging.specifiers import SpecifierSet
from packaging.version import InvalidVersion, Version

from dtype_autofix.core.registry import Patch
from dtype_autofix.core.settings import Settings

UNKNOWN = "unknown"
_NEWEST = Version("9999")


class Gate(NamedTuple):
    state: str
    reason: str

    @property
    def is_open(self) -> bool:
        return self.state == "active"


@functools.cache
def installed_version(library: str) -> str | None:
    """None if the library is absent, and UNKNOWN if it can be imported but does not state a version."""
    # Not the importlib_metadata backport, whose import replaces the finder of the whole process.
    with contextlib.suppress(Exception):  # There is no dist-info folder, or it is broken.
        if version := importlib.metadata.version(library):
            return version
    if library in sys.modules:
        return str(getattr(sys.modules[library], "__version__", UNKNOWN))
    spec = importlib.util.find_spec(library)
    # A folder of saved adapters beside the script is a namespace package, not the library.
    return UNKNOWN if spec and spec.origin else None


@functools.cache
def release(version: str) -> Version | None:
    """Nightly and vendor builds count as the release that they lead to."""
    try:
        return Version(Version(version).base_version)
    except InvalidVersion:
        return None


@functools.cache
def has_release(library: str, releases: str) -> bool:
    """Whether the installed release is among these, as in ">=2.4,<2.14". An unreadable one counts as the newest."""
    version = installed_version(library)
    return version is not None and (release(version) or _NEWEST) in SpecifierSet(releases)


def version_gate(patch: Patch) -> Gate:
    found = []
    for library, releases in patch.affected.items():
        version = installed_version(library)
        if version is None:
            return Gate("absent", f"{library} is not installed")
        # An unreadable version passes, since every repair also checks for its fault when it is called.
        if release(version) and not has_release(library, releases):
            return Gate("unaffected", f"{library} {version} is outside {releases}")
        found.append(f"{library} {version}")
    if patch.parts and not any(part_applies(patch, part) for part in patch.parts):
        return Gate("unaffected", f"none of its repairs is needed with {', '.join(found)}")
    return Gate("active", ", ".join(found))


def part_applies(patch: Patch, part: str) -> bool:
    return all(has_release(library, releases) for library, releases in patch.parts[part].items())


def gate(patch: Patch, settings: Settings) -> Gate:
    if settings.mode == "off":
        return Gate("off", "turned off by DTYPE_AUTOFIX=off")
    if patch.id in settings.disabled:
        return Gate("off", "turned off by DTYPE_AUTOFIX_DISABLE")
    if patch.opt_in and not patch.is_asked_for(settings):
        return Gate("opt-in", "not turned on")
    return version_gate(patch)


def untested_libraries(patch: Patch) -> list[str]:
    """The libraries that are newer here than any release that the patch was tested on."""
    installed = {library: release(installed_version(library) or UNKNOWN) for library in patch.tested}
    return [library for library, version in installed.items() if version and version > Version(patch.tested[library])]
