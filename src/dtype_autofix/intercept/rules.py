"""How a patch says which calls its rules are about.

A table has one row for each target: its path under the owner, and the names of its parameters. A function that is
written in Python knows its own names, so a path alone will do.
"""

from __future__ import annotations

import functools
import inspect
from collections import defaultdict
from collections.abc import Callable, Mapping
from types import FunctionType, MethodType
from typing import Any

from dtype_autofix.core import events
from dtype_autofix.intercept import dispatch, targets
from dtype_autofix.intercept.calls import Call, Function, Plan, Rule

Kind = Callable[[Any, str, Function], targets.Target]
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
    paths, public = [], vars(torch)
    functions, methods = vars(type(torch._C._VariableFunctions)), vars(torch.Tensor.__base__)
    for name in operators.split():
        if "." in name:
            paths.append(name)
            continue
        for form in name, f"{name}_":
            if form in functions:
                paths.append(form if _is_a_builtin(public.get(form)) else f"_VF.{form}")
            if form in methods and _is_a_builtin(getattr(torch.Tensor, form)):
                paths.append(f"Tensor.{form}")
    return dict.fromkeys(paths, parameters)


def _is_a_builtin(function: Any) -> bool:
    return type(function) in targets.BUILTIN_TYPES or type(_unwrapped(function)) in targets.BUILTIN_TYPES


def _unwrapped(function: Any) -> Any:
    function = function.__func__ if type(function) is MethodType else function
    return target.original if (target := targets.by_wrapper.get(function)) else function


def _rows(owner: Any, table: Mapping[str, str] | str, rule: Rule) -> list[AddRule]:
    places: defaultdict[tuple[str, bool], list[tuple[Any, str]]] = defaultdict(list)
    is_torch = getattr(owner, "__name__", "") == "torch"
    for path, names in {table: ""}.items() if isinstance(table, str) else table.items():
        *parents, name = path.split(".")
        try:
            parent = functools.reduce(getattr, parents, owner) if parents else owner
            function = getattr(parent, name)
        except AttributeError:
            if isinstance(table, str):
                raise
            # A release that lacks a public operator lacks its fault too. A private name may have been changed, though.
            if path.startswith("_"):
                events.trouble(f"{path} has gone from this release, so its faults are not repaired.")
            continue
        is_an_operator = is_torch
        if type(function) not in targets.BUILTIN_TYPES and type(function := _unwrapped(function)) is FunctionType:
            names, is_an_operator = names or _parameters_of(function), is_torch and parents == ["Tensor"]
        places[names, is_an_operator].append((parent, name))
    return [
        AddRule(rule._replace(names=tuple(names.split())), rows, _kind_of_target(is_an_operator))
        for (names, is_an_operator), rows in places.items()
    ]


def _parameters_of(function: Function) -> str:
    code = getattr(inspect.unwrap(function), "__code__", None)
    return " ".join(code.co_varnames[: code.co_argcount] if code else ())


def _kind_of_target(is_an_operator: bool) -> Kind:
    if not is_an_operator:
        return targets.PythonFunction
    from dtype_autofix.intercept.builtins import Builtin  # It needs torch, and not every patch does.

    return Builtin


class AddRule:
    """The change that adds one rule to some targets. A target's first rule wraps it, and its last unwraps it."""

    def __init__(self, rule: Rule, places: list[tuple[Any, str]], kind: Kind) -> None:
        self._rule, self._places, self._kind = rule, places, kind
        self._targets: list[targets.Target] = []

    def apply(self, patch_id: str) -> None:
        self._rule = rule = Rule(patch_id, *self._rule[1:])
        for owner, name in self._places:
            function = getattr(owner, name)
            function = function.__func__ if type(function) is MethodType else function
            self._targets.append(target := targets.by_wrapper.get(function) or self._kind(owner, name, function))
            target.add_rule(rule)

    def undo(self) -> None:
        for target in self._targets:
            target.set_rules([rule for rule in target.rules if rule is not self._rule])
