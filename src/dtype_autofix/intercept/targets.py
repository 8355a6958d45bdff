"""The one wrapper of each function that any rule is about.

Wrappers are plain functions, not wrapt proxies: torch.compile silently drops a proxy, and a bound one can be neither
pickled nor copied.
"""

from __future__ import annotations

import abc
import contextlib
import functools
import inspect
import operator
from types import BuiltinFunctionType, FunctionType, MethodDescriptorType, WrapperDescriptorType
from typing import Any

from dtype_autofix.intercept import dispatch, dynamo
from dtype_autofix.intercept.calls import Call, Function, Rule

BUILTIN_TYPES = (BuiltinFunctionType, MethodDescriptorType, WrapperDescriptorType)
by_wrapper: dict[Function, Target] = {}
_WRAPPED_WITH_TORCH = ("torch", "threading", "dtype_autofix")
_order_of_rules = operator.attrgetter("stage", "is_last_resort", "patch")


class Target(abc.ABC):
    """The rules for one function, and the places where its wrapper stands for as long as there are any."""

    def __init__(self, original: Function, wrapper: Function, places: list[tuple[Any, str]]) -> None:
        self.original, self.wrapper, self.places = original, wrapper, places
        self.rules: tuple[Rule, ...] = ()
        self.tests: list[Function | None] = []
        """Those of the rules that have to see calls which raise nothing. None passes every call."""
        dynamo.skip_frames_of(wrapper)
        by_wrapper[wrapper] = self

    def add_rule(self, rule: Rule) -> None:
        if not self.rules and rule.stage == dispatch.ON_REFUSAL:  # The hook gets here hundreds of times.
            self.rules = (rule,)
            self.bind()
        elif not any(other[:4] == rule[:4] for other in self.rules):
            self.set_rules([*self.rules, rule])

    def set_rules(self, rules: list[Rule]) -> None:
        """In order of stage, so that a rule for after the call encloses the others, and then of patch id."""
        had_rules = bool(self.rules)
        self.rules = tuple(sorted(rules, key=_order_of_rules))
        self.tests = [rule.when for rule in rules if rule.stage != dispatch.ON_REFUSAL]
        if rules and not had_rules:
            self.bind()
        elif not rules:
            self.unbind()

    @abc.abstractmethod
    def bind(self) -> None: ...

    @abc.abstractmethod
    def unbind(self) -> None: ...


class PythonFunction(Target):
    def __init__(self, owner: Any, name: str, original: Function) -> None:
        self._was_inherited = isinstance(owner, type) and name not in vars(owner)
        self._decorate: Any = classmethod if isinstance(vars(owner).get(name), classmethod) else lambda plain: plain
        super().__init__(original, self._build(name, original), [(owner, name)])
        if self._was_inherited:  # pickle finds a function by these.
            self.wrapper.__module__, self.wrapper.__qualname__ = owner.__module__, f"{owner.__qualname__}.{name}"

    def _build(self, name: str, original: Function) -> Function:
        target, outside, untouched, look_first = self, dynamo.outside, dispatch.UNTOUCHED, dispatch.look_first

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
        namespace = getattr(inspect.unwrap(original), "__globals__", globals())
        # Each wrapper gets code of its own, since dynamo tells functions apart by their code.
        named = FunctionType(wrapper.__code__.replace(co_name=name), namespace, name, None, wrapper.__closure__)
        functools.update_wrapper(named, original)
        with contextlib.suppress(ValueError):
            named.__signature__ = inspect.signature(original)  # type: ignore[attr-defined]
        return named

    def repair(self, args: tuple[Any, ...], kwargs: dict[str, Any], error: Exception) -> Any:
        return dispatch.repair(self.rules, Call(self.original, args, kwargs), error)

    def bind(self) -> None:
        put(*self.places[0], self._decorate(self.wrapper))

    def unbind(self) -> None:
        ((owner, name),) = self.places
        # If someone has wrapped it since, putting the original back would drop their wrapper.
        current = getattr(owner, name, None)
        if getattr(current, "__func__", current) is self.wrapper:
            delattr(owner, name) if self._was_inherited else put(owner, name, self._decorate(self.original))


def put(owner: Any, name: str, value: Any) -> None:
    """Importing wrapt would add a sixth to the hook's time, so what is wrapped along with torch is set without it."""
    if (owner.__module__ if isinstance(owner, type) else owner.__name__).startswith(_WRAPPED_WITH_TORCH):
        setattr(owner, name, value)
    else:
        import wrapt

        wrapt.apply_patch(owner, name, value)


def watch(owner: Any, name: str, stage: str, decide: Any) -> None:
    """Add a rule of the package's own, which belongs to no patch and stays for good."""
    function, rule = getattr(owner, name), Rule(f"the hook on {name}", stage, (), decide)
    target = by_wrapper.get(function) or PythonFunction(owner, name, function)
    target.set_rules([*(other for other in target.rules if other[:2] != rule[:2]), rule])
