"""The safe ways to change a library.

Wrappers are plain functions, never wrapt proxies: torch.compile silently drops a proxy, and a bound one can be
neither pickled nor copied.
"""

from __future__ import annotations

import functools
import inspect
import linecache
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import FunctionType
from typing import Any, Protocol

import wrapt

Function = Callable[..., Any]
Factory = Callable[[Any], Any]
"""Takes the original and returns its replacement."""

_MARK = "_dtype_autofix_patches"


class Change(Protocol):
    """One step of a patch. Building it checks that it fits; only `apply` touches the library."""

    def apply(self, patch_id: str) -> bool:
        """False if the change was there already."""

    def undo(self) -> None: ...


@dataclass
class Wrap:
    """Replaces the attribute at a dotted path under `owner` with what `factory` makes of it."""

    owner: Any
    path: str
    factory: Factory

    def __post_init__(self) -> None:
        wrapt.resolve_path(self.owner, self.path)

    def apply(self, patch_id: str) -> bool:
        self._original: Any
        self._parent, self._name, self._original = wrapt.resolve_path(self.owner, self.path)
        is_classmethod = isinstance(self._original, classmethod)
        original: Any = self._original.__func__ if is_classmethod else self._original
        patched_by = getattr(original, _MARK, ())
        if patch_id in patched_by:
            return False
        wrapper = self.factory(original)
        if isinstance(wrapper, FunctionType) and not hasattr(wrapper, "__wrapped__"):
            functools.update_wrapper(wrapper, original)
        setattr(wrapper, _MARK, (*patched_by, patch_id))
        self._replacement = classmethod(wrapper) if is_classmethod else wrapper
        wrapt.apply_patch(self._parent, self._name, self._replacement)
        return True

    def undo(self) -> None:
        # If someone has wrapped it since, putting the original back would drop their wrapper.
        if vars(self._parent).get(self._name) is self._replacement:
            wrapt.apply_patch(self._parent, self._name, self._original)


class ModuleView(wrapt.ObjectProxy):
    """What one module sees of another that it imported. A subclass overrides functions for that module alone."""

    _dtype_autofix_patches = ()  # Declared, or the proxy would set the mark on the real module.


@dataclass
class Alias:
    """Binds another name of a function to whatever an earlier change made of it."""

    owner: Any
    name: str
    source: Any

    def apply(self, patch_id: str) -> bool:
        self._original, current = getattr(self.owner, self.name), getattr(self.source, self.name)
        setattr(self.owner, self.name, current)
        return self._original is not current

    def undo(self) -> None:
        setattr(self.owner, self.name, self._original)


def passing_for(original: Function, wrapper: Function, host: Function | None = None) -> Function:
    """Make a wrapper on the forward path look like the Python function that it wraps, to torch's compilers.

    The wrapper may use only builtins and its closure, because it is rebuilt on the original's globals.
    """
    return functools.update_wrapper(housed_with(host or original, wrapper), original)


def housed_with(host: Function, function: Function) -> Function:
    """Copy a closure-only function so that it seems to live where `host` does.

    TorchScript reads a wrapped function's source but the wrapper's globals. Dynamo skips, inlines or compiles a
    function by how its file name starts, so a name that extends the host's gets the host's treatment, and a program
    keeps its graphs.
    """
    host = inspect.unwrap(host)
    source = Path(function.__code__.co_filename)
    filename = f"{host.__code__.co_filename}+dtype_autofix.{source.parent.name}.{source.stem}"
    linecache.cache[filename] = (lambda: source.read_text(encoding="utf-8"),)
    code = function.__code__.replace(co_filename=filename)
    return FunctionType(code, host.__globals__, function.__name__, function.__defaults__, function.__closure__)
