"""The one wrapper of each function that any rule is about.

Wrappers are plain functions, not wrapt proxies: torch.compile silently drops a proxy, and a bound one can be neither
pickled nor copied.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
from types import FunctionType
from typing import Any

import wrapt

from dtype_autofix.intercept import dispatch, dynamo
from dtype_autofix.intercept.calls import Call, Function, Rule

by_wrapper: dict[Function, Target] = {}


class Target:
    """A function that is written in Python."""

    def __init__(self, owner: Any, name: str, original: Function) -> None:
        self.original = original
        self.rules: tuple[Rule, ...] = ()
        self.tests: list[Function | None] = []
        """Those of the rules that have to see calls which raise nothing. None passes every call."""
        self.places = [(owner, name)]
        self._was_inherited = isinstance(owner, type) and name not in vars(owner)
        self._decorate: Any = classmethod if isinstance(vars(owner).get(name), classmethod) else lambda plain: plain
        self.wrapper = self._build(name)
        if self._was_inherited:  # pickle finds a function by these.
            self.wrapper.__module__, self.wrapper.__qualname__ = owner.__module__, f"{owner.__qualname__}.{name}"
        dynamo.skip_frames_of(self.wrapper)
        by_wrapper[self.wrapper] = self

    def _build(self, name: str) -> Function:
        target, original, outside, untouched = self, self.original, dynamo.outside, dispatch.UNTOUCHED
        look_first = dispatch.look_first

        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if target.tests:
                outcome = outside(look_first, target.rules, original, args, kwargs)
                if outcome is not untouched:
                    return outcome
            try:
                return original(*args, **kwargs)
            except Exception as error:
                outcome = outside(target.repair, args, kwargs, error)
                if outcome is untouched:
                    raise
                return outcome

        # TorchScript compiles the original's source, but looks its names up in the wrapper's globals.
        named = self.named(wrapper, name, getattr(inspect.unwrap(original), "__globals__", globals()))
        with contextlib.suppress(ValueError):
            named.__signature__ = inspect.signature(original)  # type: ignore[attr-defined]
        return named

    def named(self, wrapper: Any, name: str, namespace: dict[str, Any]) -> Function:
        """Each wrapper gets code of its own, since dynamo tells functions apart by their code."""
        copy = FunctionType(wrapper.__code__.replace(co_name=name), namespace, name, None, wrapper.__closure__)
        if inspect.isbuiltin(original := self.original) or inspect.ismethoddescriptor(original):
            # update_wrapper is slow to find out what a builtin lacks, and there are hundreds of them.
            vars(copy)["__wrapped__"], copy.__name__, copy.__doc__ = original, original.__name__, original.__doc__
            return copy
        return functools.update_wrapper(copy, original)

    def repair(self, args: tuple[Any, ...], kwargs: dict[str, Any], error: Exception) -> Any:
        return dispatch.repair(self.rules, Call(self.original, args, kwargs), error)

    def set_rules(self, rules: list[Rule]) -> None:
        """In order of stage, so that a rule for after the call encloses the others, and then of patch id."""
        had_rules = bool(self.rules)
        self.rules = tuple(sorted(rules, key=lambda rule: (rule.stage, rule.is_last_resort, rule.patch)))
        self.tests = [rule.when for rule in rules if rule.stage != dispatch.ON_REFUSAL]
        if rules and not had_rules:
            self.bind()
        elif not rules:
            self.unbind()

    def bind(self) -> None:
        for owner, name in self.places:
            self._put(owner, name, self.wrapper)

    def unbind(self) -> None:
        for owner, name in self.places:
            # If someone has wrapped it since, putting the original back would drop their wrapper.
            current = owner[name] if isinstance(owner, dict) else getattr(owner, name, None)
            if getattr(current, "__func__", current) is self.wrapper:
                delattr(owner, name) if self._was_inherited else self._put(owner, name, self.original)

    def _put(self, owner: Any, name: str, function: Function) -> None:
        if isinstance(owner, dict):
            owner[name] = function
        else:
            wrapt.apply_patch(owner, name, self._decorate(function))


def watch(owner: Any, name: str, stage: str, decide: Any) -> None:
    """Add a rule of the package's own, which belongs to no patch and stays for good."""
    function, rule = getattr(owner, name), Rule(f"the hook on {name}", stage, (), decide)
    target = by_wrapper.get(function) or Target(owner, name, function)
    target.set_rules([*(other for other in target.rules if other[:2] != rule[:2]), rule])
