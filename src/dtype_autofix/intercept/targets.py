"""A target is a function that rules are about. It has one wrapper, which all patches share.

A wrapper is put in place as its library's import ends, and stays there even if it loses its rules. Programs keep
functions in tables and wrap them again, so a function's identity must never change later.
"""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Iterable
from typing import Any

from dtype_autofix.context import dynamo
from dtype_autofix.intercept import dispatch, wrapper
from dtype_autofix.intercept.calls import ON_REFUSAL, STAGES, Call, Decide, Function, Rule, every_call

Place = tuple[Any, str]
"""A module or a class with an attribute's name, or a dictionary with a key."""
by_wrapper: dict[Function, Target] = {}


class RuleSet:
    rules: tuple[Rule, ...] = ()
    watching_rules: tuple[Rule, ...] = ()
    """Those that have to see calls which raise nothing."""

    def add_rule(self, rule: Rule) -> None:
        if rule not in self.rules:  # A module can be run twice, by a reload.
            self.set_rules([*self.rules, rule])

    def remove_rules_of(self, patch: str) -> None:
        self.set_rules(rule for rule in self.rules if rule.patch != patch)

    def set_rules(self, rules: Iterable[Rule]) -> None:
        self.rules = tuple(sorted(rules, key=lambda rule: (STAGES.index(rule.stage), rule.is_last_resort, rule.patch)))
        self.watching_rules = tuple(rule for rule in self.rules if rule.stage != ON_REFUSAL)
        for rule in self.watching_rules:
            dynamo.skip_frames_of(rule.when)


class Target(RuleSet):
    """A function that is written in Python. Its wrapper uses `needs_precheck`, `precheck` and `repair`."""

    is_a_builtin = False
    needs_precheck: Callable[[tuple[Any, ...], dict[str, Any]], bool] | None = None
    """The cheapest test that will do, or None. The fullest one at every call would add a tenth to a toy's step."""

    def __init__(self, owner: Any, name: str, original: Function) -> None:
        self.original, self.places = original, [(owner, name)]
        # TorchScript compiles the original's source, but looks its names up in the wrapper's globals.
        self.wrapper = wrapper.build(self, original, name, getattr(inspect.unwrap(original), "__globals__", None))
        with contextlib.suppress(ValueError):
            self.wrapper.__signature__ = inspect.signature(original)  # type: ignore[attr-defined]
        if isinstance(owner, type) and name not in vars(owner):  # pickle finds a function by these.
            self.wrapper.__module__, self.wrapper.__qualname__ = owner.__module__, f"{owner.__qualname__}.{name}"

    def set_rules(self, rules: Iterable[Rule]) -> None:
        super().set_rules(rules)
        self.choose_test()

    def choose_test(self) -> None:
        self.needs_precheck = self._is_wanted if self.watching_rules else None

    @dynamo.skip_frames_of
    def _is_wanted(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        return dynamo.call_without_dynamo(dispatch.any_wants, self.watching_rules, args, kwargs)

    def precheck(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return dispatch.run_before_rules(self.rules, Call(self.original, args, kwargs))

    def repair(self, args: tuple[Any, ...], kwargs: dict[str, Any], error: Exception) -> Any:
        return dispatch.repair(self.rules, Call(self.original, args, kwargs), error)


def resolve(owner: Any, path: str) -> tuple[Any, str, Function]:
    """The function at a dotted path, with its parent and its name there."""
    import wrapt  # Not at the top, since the commands read the patches' declarations and wrap nothing.

    parent, name, value = wrapt.resolve_path(owner, path)
    return parent, name, value.__func__ if isinstance(value, (classmethod, staticmethod)) else value


def original_of(function: Function) -> Function:
    return target.original if (target := by_wrapper.get(function)) else function


def target_at(owner: Any, name: str, kind: type[Target] = Target) -> Target:
    """The first to ask for a target has it wrapped."""
    *_, function = resolve(owner, name)
    if function in by_wrapper:
        return by_wrapper[function]
    target = kind(owner, name, function)
    by_wrapper[target.wrapper] = target
    for place in target.places:
        put(place, target.wrapper)
    return target


def put(place: Place, function: Any) -> None:
    import wrapt

    owner, name = place
    if isinstance(owner, dict):
        owner[name] = function
        return
    current = wrapt.resolve_path(owner, name)[-1] if isinstance(owner, type) else None
    decorator: Any = type(current) if isinstance(current, (classmethod, staticmethod)) else None
    wrapt.apply_patch(owner, name, decorator(function) if decorator else function)


def add_internal_hook(owner: Any, name: str, stage: str, decide: Decide, when: Function = every_call) -> None:
    """Add a rule of the package's own, which belongs to no patch. Adding it again replaces it."""
    target, label = target_at(owner, name), f"the hook {stage} {name}"
    target.remove_rules_of(label)
    target.add_rule(Rule(stage, decide, when, patch=label))
