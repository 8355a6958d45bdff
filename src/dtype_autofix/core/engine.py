"""Applies each patch when its target module has been imported, and keeps each patch's state.

Nothing here holds a lock while it imports: another thread may be importing torch and be on its way here.
"""

from __future__ import annotations

import functools
import importlib
import sys
import threading
from collections import defaultdict
from collections.abc import Callable
from types import ModuleType
from typing import Protocol

from dtype_autofix.core import events, gates, registry


class Change(Protocol):
    """One step of a patch. Building it checks that it fits, and only `apply` touches the library."""

    def apply(self, patch_id: str) -> None:
        """Does nothing if the change is there already."""

    def undo(self, patch_id: str) -> None: ...


_lock = threading.RLock()
_is_patching = False
_watched: set[str] = set()
_seen: set[str] = set()
_applied: defaultdict[str, list[Change]] = defaultdict(list)
_skipped: dict[str, str] = {}
_callbacks: defaultdict[str, list[Callable[[ModuleType], None]]] = defaultdict(list)


def watch_through(watched: set[str]) -> None:
    global _watched
    if _watched is not watched:
        watched.update(_watched, *(patch.targets for patch in registry.patches().values()))
        _watched = watched


def start_patching() -> None:
    """Apply the patches from now on. Until then the engine only runs callbacks, as `diagnose` needs when it is off."""
    global _is_patching
    _is_patching = True
    _seen.clear()


def modules_imported(latest: ModuleType | None) -> None:
    """Takes `latest`, and every watched module that was imported before it and that the import hook did not see."""
    missed = (_finished_module(name) for name in sorted(_watched - _seen))
    for module in dict.fromkeys(filter(None, [*missed, latest])):
        _seen.add(module.__name__)
        for patch in registry.patches().values():
            if _is_patching and module.__name__ in patch.targets:
                _apply(patch, module)
        for callback in list(_callbacks.get(module.__name__, ())):
            _call(callback, module)


def when_imported(name: str, callback: Callable[[ModuleType], None]) -> Callable[[], None]:
    """Run a callback after a module's patches, and again after a reload. The function that is returned cancels that."""
    _callbacks[name].append(callback)
    is_yet_to_be_taken = name in _watched and name not in _seen
    _watched.add(name)
    if not is_yet_to_be_taken and (module := _finished_module(name)):
        _seen.add(name)
        _call(callback, module)
    return functools.partial(_callbacks[name].remove, callback)


def _call(callback: Callable[[ModuleType], None], module: ModuleType) -> None:
    try:
        callback(module)
    except Exception as error:
        events.internal_warning(
            f"could not adapt to this release of {module.__name__}: {error!r}", once_for=module.__name__
        )


def _finished_module(name: str) -> ModuleType | None:
    module = sys.modules.get(name)
    return module if isinstance(module, ModuleType) and not getattr(module.__spec__, "_initializing", False) else None


def _apply(patch: registry.Patch, module: ModuleType) -> None:
    try:
        if patch.id not in _skipped and gates.gate(patch, registry.current_settings()).is_open:
            changes = list(importlib.import_module(f"{patch.advice.module}.fix").changes(module))
            with _lock:
                for change in changes:
                    _applied[patch.id].append(change)  # First, so that one that fails half way is undone too.
                    change.apply(patch.id)
    except Exception as error:  # A fork or a renamed target must not break the import.
        _skip(patch.id, f"{type(error).__name__}: {error}")


def _skip(patch_id: str, reason: str) -> None:
    with _lock:
        _skipped[patch_id] = reason
        for change in reversed(_applied.pop(patch_id, [])):
            change.undo(patch_id)
    events.internal_warning(f"{patch_id} is skipped, because it does not fit the installed library: {reason}")


def state_of(patch_id: str, hook_is_installed: bool = True) -> gates.Gate:
    if reason := _skipped.get(patch_id) or registry.broken_folders().get(patch_id):
        return gates.Gate("skipped", reason)
    patch = registry.patches()[patch_id]
    gate = gates.gate(patch, registry.current_settings())
    if not gate.is_open:
        return gate
    if patch_id in _applied:
        return gates.Gate("applied", gate.reason)
    if not hook_is_installed:
        return gates.Gate("waiting", "install() has not been called")
    return gates.Gate("waiting", f"{patch.targets[0]} has not been imported")
