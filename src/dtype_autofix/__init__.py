"""Repairs dtype faults between torch and the libraries around it.

This module loads in every Python process, so it imports nothing that `site` has not, `__future__` included.
The rest of the package loads when a watched library does.

PYTEST_DONT_REWRITE: pytest would warn that it cannot rewrite a plugin's package that was imported before it started.
"""

import _thread
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

    from dtype_autofix.blocks import DiagnoseBlock
    from dtype_autofix.core.public import PatchStatus, Status, StrictModeError
    from dtype_autofix.reports.report import Finding, Report

__all__ = ["Finding", "PatchStatus", "Report", "Status", "StrictModeError", "diagnose", "install", "status"]
__version__ = "0.3.0"

_OFF = ("off", "0", "false", "no")
_watched: "set[str]" = set()
_install_was_called = _is_installed = False


def install() -> None:
    """Start the package. The .pth file calls this; call it yourself only where no .pth file runs."""
    global _install_was_called, _is_installed
    _install_was_called = True
    is_off = os.environ.get("DTYPE_AUTOFIX", "").strip().lower() in _OFF
    session = os.environ.get("DTYPE_AUTOFIX_SESSION", "")
    if _is_installed or (is_off and not session):
        return
    _is_installed = True
    # A patch's folder is named <library>_<fault>, so the libraries are known without importing any patch.
    _watched.update(name.partition("_")[0] for name in os.listdir(_patches_folder()) if name[0] not in "_.")
    sys.meta_path.insert(0, _finder)
    if session.startswith("fix"):
        from dtype_autofix.fix import launch

        _watched.update(launch.begin())
    if not _watched.isdisjoint(sys.modules):
        _hand_to_engine(None)


def diagnose(*, precision: bool = False, max_drift: "float | None" = None) -> "DiagnoseBlock":
    """Watch the operators of a `with` block, which is given a `Report` of where its numbers went wrong.

    With `precision`, also measure how far the half-precision results are from float32. `max_drift` is the share above
    which that is a finding, 0.12 by default. It implies `precision`.
    """
    from dtype_autofix.core.gates import has_release

    if has_release("torch", "<2.0"):
        raise RuntimeError("dtype_autofix.diagnose needs torch 2.0 or later.")
    from dtype_autofix.blocks import DiagnoseBlock

    return DiagnoseBlock(precision, max_drift)


def load_ipython_extension(shell: "Any") -> None:
    """Register `%%diagnose`. `%load_ext dtype_autofix` calls this."""
    from dtype_autofix import magic

    magic.register(shell)


def status() -> "Status":
    """What is applied in this process and what has fired, as data that `json.dumps` accepts."""
    from dtype_autofix import startup

    return startup.status(_is_installed)


if not TYPE_CHECKING:  # A type checker would take any name for an attribute.

    def __getattr__(name):
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from importlib import import_module

        home = "reports.report" if name in ("Finding", "Report") else "core.public"
        return getattr(import_module(f"{__name__}.{home}"), name)


def _patches_folder() -> str:
    package = os.path.dirname(__file__)
    source, _ = os.path.split(package)
    if os.path.basename(source) == "src" and os.path.isdir(checkout := os.path.join(source, os.pardir, "patches")):
        return os.path.normpath(checkout)
    return os.path.join(package, "patches")


def _hand_to_engine(module: "ModuleType | None") -> None:
    try:
        from dtype_autofix import startup

        startup.library_imported(module, _watched, _is_installed)
    except Exception as error:  # A broken install of this package must not break the user's import.
        if _watched:
            print(f"dtype-autofix: could not start, so nothing is repaired: {error!r}", file=sys.stderr)
        _watched.clear()


class _Finder:
    """Lets the other finders find a watched module, then arranges to hear when it has been run."""

    def __init__(self) -> None:
        # Other import hooks delegate the same way and so call this one again.
        self._searching: set[tuple[int, str]] = set()

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "ModuleSpec | None":
        if name not in _watched or (search := (_thread.get_ident(), name)) in self._searching:
            return None
        self._searching.add(search)
        try:
            for finder in list(sys.meta_path):
                if hasattr(finder, "find_spec") and (spec := finder.find_spec(name, path, target)):
                    if hasattr(spec.loader, "exec_module"):
                        spec.loader = _Loader(spec.loader)  # type: ignore[assignment]
                    return spec
            return None
        finally:
            self._searching.discard(search)


class _Loader:
    """Passes for the real loader until the module runs, and leaves no trace on the module."""

    def __init__(self, loader: "Any") -> None:
        self._loader = loader

    @property  # type: ignore[misc]
    def __class__(self) -> "Any":
        return self._loader.__class__

    def __getattr__(self, name: str) -> "Any":
        return getattr(self._loader, name)

    def __reduce_ex__(self, protocol: "Any") -> "Any":
        return self._loader.__reduce_ex__(protocol)

    def exec_module(self, module: "ModuleType") -> None:
        if module.__spec__ is not None and module.__spec__.loader is self:  # type: ignore[comparison-overlap]
            module.__spec__.loader = self._loader
        if getattr(module, "__loader__", None) is self:
            module.__loader__ = self._loader
        self._loader.exec_module(module)
        # Not in find_spec: finders run under the global import lock, where importing can deadlock.
        _hand_to_engine(module)


_finder = _Finder()
