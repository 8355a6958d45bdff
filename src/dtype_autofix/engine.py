"""Applies each patch when its target module has been imported, and keeps each patch's state.

Nothing here holds a lock while it imports: another thread may be importing torch and be on its way here.
"""

from __future__ import annotations

import contextlib
import importlib
import sys
import threading
from collections import defaultdict
from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING, Any

import dtype_autofix
from dtype_autofix import crashes, gates, notices, registry

if TYPE_CHECKING:
    from dtype_autofix.wrapping import Change

_lock = threading.RLock()
_started = False
_seen: set[str] = set()
_applied: defaultdict[str, list[Change]] = defaultdict(list)
_skipped: dict[str, str] = {}
_callbacks: defaultdict[str, list[Callable[[ModuleType], None]]] = defaultdict(list)


def start() -> None:
    global _started
    patches, settings = registry.patches(), registry.current_settings()
    if settings.mode == "off":
        return
    with _lock:
        first, _started = not _started, True
        if first:
            dtype_autofix._watched.update(*(patch.targets for patch in patches.values()))
    if first:
        for mistake in settings.mistakes:
            notices.warn(mistake)
        crashes.watch()
        when_imported(crashes.IPYTHON, crashes.watch_ipython)
    # Modules that were imported before install(), or by a finder that stands ahead of ours.
    for name in sorted(dtype_autofix._watched - _seen):
        if module := _finished_module(name):
            module_imported(module)


def module_imported(module: ModuleType) -> None:
    if not _started:
        return
    _seen.add(module.__name__)
    for callback in _callbacks.get(module.__name__, ()):
        _call(callback, module)
    for patch in registry.patches().values():
        if module.__name__ in patch.targets and patch.id not in _skipped:
            try:
                _apply(patch, module)
            except Exception as error:  # A fork or a renamed target must not break the import.
                _skip(patch, f"{type(error).__name__}: {error}")


def when_imported(name: str, callback: Callable[[ModuleType], None]) -> None:
    """For work that belongs to no one patch. The callback has to bear being called twice."""
    _callbacks[name].append(callback)
    dtype_autofix._watched.add(name)
    if module := _finished_module(name):
        _call(callback, module)


def _call(callback: Callable[[ModuleType], None], module: ModuleType) -> None:
    try:
        callback(module)
    except Exception as error:
        notices.warn(f"could not adapt to this release of {module.__name__}: {error!r}")


def _finished_module(name: str) -> ModuleType | None:
    module = sys.modules.get(name)
    return module if isinstance(module, ModuleType) and not getattr(module.__spec__, "_initializing", False) else None


def _apply(patch: registry.Patch, module: ModuleType) -> None:
    if not gates.gate(patch, registry.current_settings()).is_open:
        return
    changes = list(importlib.import_module(f"{patch.advice.module}.fix").changes(module))
    with _lock:
        for change in changes:
            if change.apply(patch.id):
                _applied[patch.id].append(change)


def _skip(patch: registry.Patch, reason: str) -> None:
    with _lock:
        _skipped[patch.id] = reason
        for change in reversed(_applied.pop(patch.id, [])):
            with contextlib.suppress(AttributeError):
                change.undo()
    notices.warn(f"{patch.id} is skipped, because it does not fit the installed library: {reason}")


def state_of(patch: registry.Patch) -> gates.Gate:
    if patch.id in _skipped:
        return gates.Gate("skipped", _skipped[patch.id])
    gate = gates.gate(patch, registry.current_settings())
    if not gate.is_open:
        return gate
    if patch.id in _applied:
        return gates.Gate("applied", gate.reason)
    if not dtype_autofix._install_was_called:
        return gates.Gate("waiting", "install() has not been called")
    return gates.Gate("waiting", f"{patch.targets[0]} has not been imported")


def status() -> dict[str, Any]:
    fired = notices.counts()
    return {
        "mode": registry.current_settings().mode,
        "installed": dtype_autofix._finder in sys.meta_path,
        "patches": {
            patch.id: {**state_of(patch)._asdict(), "fired": fired[patch.id]} for patch in registry.patches().values()
        },
    }
