"""Imports the package's own modules when a call first needs them, which keeps them out of the import hook's time."""

from __future__ import annotations

import functools
import importlib
import os
import sys
import threading
from types import ModuleType
from typing import Any

from dtype_autofix.intercept.calls import Function

_importing = threading.RLock()
_modules: dict[str, ModuleType] = {}


def module(name: str) -> Any:
    if name not in _modules:
        with _importing:
            _modules[name] = importlib.import_module(name)
    return _modules[name]


@functools.cache
def deferred(module_name: str, name: str) -> Function:
    """A rule's function. While its module cannot be loaded, it answers None, and the call goes on as it is."""
    return functools.partial(_ask, module_name, name)


def _ask(module_name: str, name: str, *args: Any) -> Any:
    if module_name not in _modules:
        try:
            if sys.is_finalizing() or _is_torch_mocked():
                return None
            module(module_name)
        except RecursionError:  # An import needs a deeper stack than the user's call does.
            return None
    return getattr(_modules[module_name], name)(*args)


def _is_torch_mocked() -> bool:
    """A module that is imported now would keep the mock after the user's test has ended."""
    return sys.modules["torch"].Tensor is not sys.modules["torch._tensor"].Tensor


if hasattr(os, "register_at_fork"):
    # A child that is forked while another thread imports a module would wait for that module for ever.
    os.register_at_fork(
        before=_importing.acquire, after_in_parent=_importing.release, after_in_child=_importing.release
    )
