"""How a patch says which calls its rules are about.

A table has one row for each target: its path under the owner, and the names of its parameters. A function that is
written in Python knows its own names, so a path alone will do.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import wrapt

from dtype_autofix.core import events
from dtype_autofix.intercept import dispatch, targets
from dtype_autofix.intercept.calls import Call, Function, Plan, Rule

Decide = Callable[[Call], "Plan | None"]


def on_refusal(
    owner: Any,
    table: Mapping[str, str] | str,
    decide: Decide,
    foresee: Callable[[Call], bool] | None = None,
    spares_fallbacks: bool = False,
    is_last_resort: bool = False,
) -> list[AddRule]:
    """The rule sees only calls that have raised. Nearly every rule is of this kind."""
    return _rows(
        owner, table, Rule("", dispatch.ON_REFUSAL, (), decide, None, foresee, spares_fallbacks, is_last_resort)
    )


def before(
    owner: Any, table: Mapping[str, str] | str, decide: Decide, when: Function | None = None, given: str = ""
) -> list[AddRule]:
    """For a fault that raises nothing. The rule may read metadata, and nothing that a mode or a tracer records."""
    return _rows(owner, table, Rule("", dispatch.BEFORE, (), decide, when, given=given))


def after(owner: Any, table: Mapping[str, str] | str, decide: Decide, when: Function | None = None) -> list[AddRule]:
    """For a result that is wrong without an error."""
    return _rows(owner, table, Rule("", dispatch.AFTER, (), decide, when))


def spellings(torch: Any, operators: str, parameters: str = "") -> dict[str, str]:
    """The rows for each operator's function, method and in-place forms. For a function in Python, its builtin."""
    paths = []
    for name in operators.split():
        if "." in name:
            paths.append(name)
            continue
        for form in name, f"{name}_":
            if form in _names_of(torch._C._VariableFunctions):
                paths.append(f"_VF.{form}")
            if form in _builtin_methods(torch.Tensor):
                paths.append(f"Tensor.{form}")
    return dict.fromkeys(paths, parameters)


@functools.cache
def _names_of(owner: Any) -> frozenset[str]:
    return frozenset(dir(owner))


@functools.cache
def _builtin_methods(tensor: type) -> frozenset[str]:
    in_python = {name for name, value in vars(tensor).items() if inspect.isfunction(value)}
    return _names_of(tensor.__base__) - {name for name in in_python if vars(tensor)[name] not in targets.by_wrapper}


def _rows(owner: Any, table: Mapping[str, str] | str, rule: Rule) -> list[AddRule]:
    if isinstance(table, str):
        return [AddRule(owner, table, rule)]
    rules = {names: rule._replace(names=tuple(names.split())) for names in set(table.values())}
    return [AddRule(owner, path, rules[names]) for path, names in table.items() if _exists(owner, path)]


def _exists(owner: Any, path: str) -> bool:
    """A release that lacks a public operator lacks its fault too. A private name may have been changed, though."""
    found = functools.reduce(lambda parent, name: getattr(parent, name, None), path.split("."), owner)
    if found is None and path.startswith("_"):
        events.trouble(f"{path} has gone from this release, so its faults are not repaired.")
    return found is not None


class AddRule:
    """The change that adds one rule to one target. The first such change wraps the target, and the last unwraps it."""

    def __init__(self, owner: Any, path: str, rule: Rule, kind: type[targets.Target] | None = None) -> None:
        self._owner, self._name, _ = wrapt.resolve_path(owner, path)
        self._rule, self._kind = rule, kind
        function = self._current()
        if (target := targets.by_wrapper.get(function)) is not None:
            function = target.original
        is_operator = not inspect.isfunction(function) or path.startswith("Tensor.")
        if kind is None and is_operator and getattr(owner, "__name__", "") == "torch":
            from dtype_autofix.intercept.builtins import Builtin

            self._kind = Builtin
        if not rule.names and inspect.isfunction(function) and inspect.isfunction(inspect.unwrap(function)):
            parameters = inspect.signature(function).parameters.values()
            self._rule = rule._replace(names=tuple(p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD))

    def _current(self) -> Any:
        function = getattr(self._owner, self._name)
        return getattr(function, "__func__", function)

    def apply(self, patch_id: str) -> None:
        function = self._current()
        self._rule = Rule(patch_id, *self._rule[1:])
        self._target = targets.by_wrapper.get(function) or (self._kind or targets.Target)(
            self._owner, self._name, function
        )
        if not any(rule[:4] == self._rule[:4] for rule in self._target.rules):
            self._target.set_rules([*self._target.rules, self._rule])

    def undo(self) -> None:
        self._target.set_rules([rule for rule in self._target.rules if rule is not self._rule])
