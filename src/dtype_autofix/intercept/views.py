"""Changes one module's use of another, and leaves every other user of that module as it is."""

from __future__ import annotations

import functools
from types import ModuleType
from typing import Any

from dtype_autofix.intercept import targets


class View(ModuleType):
    """What `owner` sees of the module that it imported as `name`. It is a change, and its functions can be targets."""

    def __init__(self, owner: ModuleType, name: str, *functions: str, **replacements: Any) -> None:
        self._owner, self._name, self._module = owner, name, getattr(owner, name)
        vars(self).update(replacements, __name__=self._module.__name__)
        for function in functions:
            setattr(self, function, self._forwarder(function))

    def _forwarder(self, name: str) -> Any:
        # Looked up at each call, because programs replace such functions too.
        return functools.wraps(getattr(self._module, name))(lambda *a, **k: getattr(self._module, name)(*a, **k))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)

    def apply(self, patch_id: str = "") -> None:
        if not isinstance(self._module, View):
            targets.put((self._owner, self._name), self)

    def undo(self, patch_id: str) -> None:
        """Like a wrapper, it stays. Without its rules it only hands calls on."""
