"""The package's own changes to other code, which belong to no patch, in groups that can be undone."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from types import ModuleType
from typing import Any

from dtype_autofix.core import engine
from dtype_autofix.intercept import rules, targets
from dtype_autofix.intercept.calls import Decide, Function, Rule, every_call


class Hooks:
    """A group of changes. `close` undoes them, the latest first. `name` says whose they are if one of them fails."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._undo_steps = contextlib.ExitStack()

    def on_close(self, function: Function, *args: Any) -> None:
        self._undo_steps.callback(function, *args)

    def close(self) -> None:
        self._undo_steps.close()

    def add(
        self, owner: Any, path: str, stage: str, decide: Decide, when: Function = every_call, parameters: str = ""
    ) -> None:
        """Add a rule to the function at `path`, unless it has that rule already."""
        row = rules.row_for(owner, path, parameters)
        target = targets.target_at(row.parent, row.name, row.kind, is_permanent=self is PERMANENT)
        if not any(rule.decide == decide for rule in target.rules):
            rule = Rule(stage, decide, when, names=row.parameters, patch=f"the hook of {self.name} on {path}")
            target.add_rule(rule)
            self.on_close(target.release, rule)

    def replace(self, owner: Any, name: Any, value: Any) -> None:
        """Set an attribute, or an item of a dictionary."""
        self.on_close(targets.put_temporarily((owner, name), value))

    def subscribe(self, subscribers: list[Any], function: Function) -> None:
        if function not in subscribers:
            subscribers.append(function)
            self.on_close(subscribers.remove, function)

    def when_imported(self, name: str, callback: Callable[[ModuleType], None]) -> None:
        self.on_close(engine.when_imported(name, callback))


PERMANENT = Hooks("dtype-autofix")
"""The changes that stay for as long as the process runs."""
