"""How a patch says which calls its rules are about.

A table has one row for each target: its path under the owner, and the names of its parameters. A function that is
written in Python knows its own names, so a path alone will do.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from types import BuiltinFunctionType, MethodDescriptorType, WrapperDescriptorType
from typing import Any, NamedTuple

from dtype_autofix.core import events
from dtype_autofix.intercept import targets
from dtype_autofix.intercept.calls import AFTER, BEFORE, ON_REFUSAL, Call, Decide, Function, Rule, every_call

Table = Mapping[str, str]
_BUILTIN_TYPES = (BuiltinFunctionType, MethodDescriptorType, WrapperDescriptorType)

absent_targets: set[str] = set()
"""The rows that the installed release lacks. A test reads this, so that a misspelt row cannot hide among them."""


def on_refusal(
    owner: Any,
    table: Table | str,
    decide: Decide,
    *,
    will_refuse: Callable[[Call], bool] | None = None,
    is_an_operator: bool = True,
    is_last_resort: bool = False,
) -> AddRule:
    """The rule sees only calls that have raised. Nearly every rule is of this kind."""
    rule = Rule(ON_REFUSAL, decide, every_call, will_refuse, is_an_operator, is_last_resort)
    return AddRule(rule, _rows(owner, table))


def before(
    owner: Any, table: Table | str, decide: Decide, *, when: Function = every_call, is_an_operator: bool = False
) -> AddRule:
    """For a fault that raises nothing. The rule may read metadata, and nothing that a mode or a tracer records."""
    return AddRule(Rule(BEFORE, decide, when, is_an_operator=is_an_operator), _rows(owner, table))


def after(owner: Any, table: Table | str, decide: Decide, *, when: Function = every_call) -> AddRule:
    """For a result that is wrong without an error."""
    return AddRule(Rule(AFTER, decide, when, is_an_operator=False), _rows(owner, table))


def reserve(owner: Any, table: Table) -> AddRule:
    """Wraps targets for a rule that is applied only later, so that healthy calls do not pay for its `when`."""
    return on_refusal(owner, table, _do_nothing)


def _do_nothing(call: Call) -> None:
    pass


def spellings(torch: Any, operators: str, parameters: str = "") -> dict[str, str]:
    """The rows for each operator's function, method and in-place forms. For a function in Python, its builtin."""
    paths = []
    for name in operators.split():
        forms = [name] if "." in name else [*_paths_of(torch, name), *_paths_of(torch, f"{name}_")]
        if not forms:
            absent_targets.add(name)
        paths += forms
    return dict.fromkeys(paths, parameters)


def _paths_of(torch: Any, name: str) -> list[str]:
    paths = []
    if name in vars(type(torch._C._VariableFunctions)):
        paths.append(name if _is_a_builtin(vars(torch).get(name)) else f"_VF.{name}")
    if name in vars(torch.Tensor.__base__) and _is_a_builtin(getattr(torch.Tensor, name)):
        paths.append(f"Tensor.{name}")
    return paths


def _is_a_builtin(function: Any) -> bool:
    return isinstance(targets.original_of(function), _BUILTIN_TYPES)


class Row(NamedTuple):
    parent: Any
    name: str
    kind: type[targets.Target]
    parameters: tuple[str, ...]


def _rows(owner: Any, table: Table | str) -> list[Row]:
    if isinstance(table, str):
        return [row_for(owner, table, "")]
    rows = []
    for path, parameters in table.items():
        try:
            rows.append(row_for(owner, path, parameters))
        except AttributeError:
            # A release that lacks a public operator lacks its fault too. A private name may have been changed, though.
            absent_targets.add(path)
            if path.startswith("_"):
                events.internal_warning(f"{path} has gone from this release, so its faults are not repaired.")
    return rows


def row_for(owner: Any, path: str, parameters: str) -> Row:
    parent, name, function = targets.resolve(owner, path)
    code = getattr(inspect.unwrap(function), "__code__", None)
    names = tuple(parameters.split()) or (code.co_varnames[: code.co_argcount] if code else ())
    if getattr(owner, "__name__", "") != "torch" or not (_is_a_builtin(function) or parent is owner.Tensor):
        return Row(parent, name, targets.Target, names)
    from dtype_autofix.intercept.builtins import Builtin  # It needs torch, and not every patch does.

    return Row(parent, name, Builtin, names)


class AddRule:
    """The change that adds one rule to the targets of a table."""

    def __init__(self, rule: Rule, rows: list[Row]) -> None:
        self._rule, self._rows = rule, rows
        self._targets: list[targets.Target] = []

    def apply(self, patch_id: str) -> None:
        for row in self._rows:
            self._targets.append(target := targets.target_at(row.parent, row.name, row.kind))
            target.add_rule(self._rule._replace(names=row.parameters, patch=patch_id))

    def undo(self, patch_id: str) -> None:
        for target in self._targets:
            target.remove_rules_of(patch_id)
