"""A target is a function that rules are about. It has one wrapper, which all patches share.

A patch's wrapper is put in place as its library's import ends, and stays there even if it loses its rules. Programs
keep functions in tables and wrap them again, so a function's identity must never change later. Only a wrapper that a
session of `diagnose` or `fix` has added is taken out again.
"""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any

from dtype_autofix.context import dynamo
from dtype_autofix.intercept import dispatch, wrapper
from dtype_autofix.intercept.calls import ON_REFUSAL, STAGES, Call, Function, Rule

Place = tuple[Any, str]
"""A module or a class with an attribute's name, or a dictionary with a key."""
by_wrapper: dict[Function, Target] = {}
builtins_by_id: dict[int, Target] = {}
"""The targets that are builtins, by the id of their wrapper."""
_taken_out: dict[tuple[int, str, int], Target] = {}
"""A later session uses the same wrapper again, since compilers remember a function by its id."""
_ABSENT = object()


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

    is_a_builtin = is_permanent = False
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

    def install(self, key: tuple[int, str, int]) -> None:
        self._key, self._undo_steps = key, [put_temporarily(place, self.wrapper) for place in self.places]

    def release(self, rule: Rule) -> None:
        """Remove a rule. If it was the last of a target that is not permanent, put the original function back."""
        self.set_rules(each for each in self.rules if each is not rule)
        if not (self.rules or self.is_permanent):
            for undo in self._undo_steps:
                undo()
            _taken_out[self._key] = by_wrapper.pop(self.wrapper)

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


def builtin_behind(value: Any) -> Function | None:
    """The builtin that a wrapper stands for, or None for any other value. The value need not be hashable."""
    return target.original if (target := builtins_by_id.get(id(value))) else None


def wrapped_builtins() -> list[tuple[Function, Function]]:
    """Each wrapper of a builtin, with that builtin."""
    return [(target.wrapper, target.original) for target in builtins_by_id.values()]


def unwrap_imported_names(modules: Iterable[ModuleType]) -> None:
    """Give modules the originals of the wrappers that they have imported, and that have been taken out since."""
    originals = {id(target.wrapper): target.original for target in _taken_out.values()}
    for names in map(vars, modules):
        names.update({name: originals[id(value)] for name, value in list(names.items()) if id(value) in originals})


def target_at(owner: Any, name: str, kind: type[Target] = Target, is_permanent: bool = True) -> Target:
    """Return the target for a function. The first to ask for it has it wrapped."""
    *_, function = resolve(owner, name)
    if not (target := by_wrapper.get(function)):
        key = id(owner), name, id(function)
        target = _taken_out.pop(key, None) or kind(owner, name, function)
        by_wrapper[target.wrapper] = target
        if target.is_a_builtin:
            builtins_by_id[id(target.wrapper)] = target
        target.install(key)
    target.is_permanent |= is_permanent
    return target


def put(place: Place, value: Any) -> None:
    import wrapt

    owner, name = place
    if isinstance(owner, dict):
        owner[name] = value
        return
    current = inspect.getattr_static(owner, name, None) if isinstance(owner, type) else None
    decorator: Any = type(current) if isinstance(current, (classmethod, staticmethod)) else None
    wrapt.apply_patch(owner, name, decorator(value) if decorator else value)


def put_temporarily(place: Place, value: Any) -> Callable[[], None]:
    """Put a value in a place, and return a function that undoes this unless the program has replaced the value."""
    owner, name = place
    entries = owner if isinstance(owner, dict) else vars(owner)
    earlier = entries.get(name, _ABSENT)
    put(place, value)
    ours = entries.get(name)

    def undo() -> None:
        if entries.get(name) is not ours:
            return
        if earlier is _ABSENT:  # A class has inherited it, or a module has looked it up elsewhere.
            delattr(owner, name)
        elif isinstance(owner, dict):
            owner[name] = earlier
        else:
            setattr(owner, name, earlier)

    return undo
