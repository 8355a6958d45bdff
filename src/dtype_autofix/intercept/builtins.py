"""Wraps one of torch's builtins, or a method of Tensor, under every name that it has."""

from __future__ import annotations

import functools
import operator
import sys
from collections import defaultdict
from types import BuiltinFunctionType, FunctionType
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from dtype_autofix.core import engine
from dtype_autofix.intercept import compilers, dispatch, dynamo, late, overrides, targets, tracing
from dtype_autofix.intercept.calls import Call, Function, Plan, Rule
from dtype_autofix.intercept.guard import FAILED, guarded

if TYPE_CHECKING:
    from dtype_autofix.intercept.shortcuts import Shortcuts

_NAMESPACES = ("functional", "nn.functional", "linalg", "fft", "special")
_PRIVATE_NAMESPACES = ("_C", "_C._nn", "_C._linalg", "_C._fft", "_C._special")
_HOMES = {home: vars(home) for home in (torch, *operator.attrgetter(*_PRIVATE_NAMESPACES)(torch))}
"""In these, a builtin has no other name than its own."""
_PLAIN = (Tensor, torch.nn.Parameter)
_MISSES_THAT_COST_A_REFUSAL = 32
"""Every call of a target looks for its shortcuts, so a fault that is rarer than this is cheaper without one."""
_has_override = torch.overrides.has_torch_function
_tracers: set[str] = set()
"""The kinds of tracer that have been used in this process."""


class Builtin(targets.Target):
    def __init__(self, owner: Any, name: str, original: Function) -> None:
        is_a_method, own_name = isinstance(owner, type), original.__name__
        is_a_variable_function = not is_a_method and getattr(torch._C._VariableFunctions, own_name, None) is original
        # The others tell modes and subclasses their own old self, so `func is torch.matmul` would be false there.
        self._names_its_wrapper = not (is_a_variable_function or type(original) is FunctionType)
        self._shortcuts: Shortcuts | None = None
        self.is_alert = bool(_tracers) or not self._names_its_wrapper
        """Whether a call needs any look at all before it is made. The hottest builtins need none."""
        self.given, self.position = "", 0
        """An optional argument, without which a call needs no look either."""
        self.path = f"Tensor.{name}" if is_a_method else own_name
        places = (not is_a_method and _places(original, is_a_variable_function)) or [(owner, name)]
        self._was_inherited = is_a_method and name not in vars(owner)
        wrapper = self._build(original)
        # pickle and fx find a function by these.
        wrapper.__module__ = "torch._tensor" if is_a_method else places[0][0].__name__
        wrapper.__qualname__ = self.path if is_a_method else places[0][1]
        super().__init__(original, wrapper, places)
        compilers.introduce(wrapper, original)

    def _build(self, original: Function) -> Function:
        target = self

        def wrapper(*args: Any, **kwargs: Any) -> Any:
            # Each step of this test costs a healthy program more than the one before it.
            if (
                target.is_alert
                and (not target.given or len(args) > target.position or kwargs.get(target.given) is not None)
                and target.wants_a_look(args, kwargs)
            ):
                if args and not isinstance(args[0], Tensor) and dynamo.outside(_keeps, type(args[0]), target.path):
                    return target.wrapper(*args[1:], **kwargs)
                outcome = dynamo.outside(target.look_first, args, kwargs)
                if outcome is not dispatch.UNTOUCHED:
                    return outcome
            try:
                return original(*args, **kwargs) if kwargs else original(*args)
            except Exception as error:
                outcome = dynamo.outside(target.repair, args, kwargs, error)
                if outcome is dispatch.UNTOUCHED:
                    raise
                return outcome

        # Each wrapper gets code of its own, since dynamo tells functions apart by their code.
        wrapper.__code__ = wrapper.__code__.replace(co_name=self.path)
        if type(original) is FunctionType:
            return functools.update_wrapper(wrapper, original)
        # update_wrapper is slow to find out what a builtin lacks, and there are hundreds of them.
        wrapper.__wrapped__, wrapper.__name__, wrapper.__doc__ = original, original.__name__, original.__doc__  # type: ignore[attr-defined]
        wrapper.__annotations__ = {}
        return wrapper

    def set_rules(self, rules: list[Rule]) -> None:
        super().set_rules(rules)
        self._drop_shortcuts()
        for test in filter(None, self.tests):
            dynamo.skip_frames_of(test)

    def _drop_shortcuts(self) -> None:
        self._shortcuts = None
        wanted = {(rule.given, rule.names) for rule in self.rules if rule.stage != dispatch.ON_REFUSAL}
        if _tracers or not self._names_its_wrapper or len(wanted) > 1:
            self.alert()
        else:
            self.is_alert, (given, names) = bool(wanted), wanted.pop() if wanted else ("", ())
            self.position, self.given = names.index(given) if given else 0, given

    def bind(self) -> None:
        for owner, name in self.places:
            (operator.setitem if type(owner) is dict else setattr)(owner, name, self.wrapper)

    def unbind(self) -> None:
        for owner, name in self.places:
            members = owner if type(owner) is dict else vars(owner)
            # If someone has wrapped it since, putting the original back would drop their wrapper.
            if members.get(name) is self.wrapper and self._was_inherited:
                delattr(owner, name)
            elif members.get(name) is self.wrapper:
                (operator.setitem if type(owner) is dict else setattr)(owner, name, self.original)

    def alert(self) -> None:
        self.is_alert, self.given = True, ""

    @functools.cached_property
    def _takes_lists(self) -> bool:
        """Looking through a call's arguments for lists would cost more than the rest of the wrapper."""
        schemas = " ".join(map(str, torch._C._jit_get_schemas_for_operator(f"aten::{self.original.__name__}")))
        return not schemas or "Tensor[]" in schemas or "Tensor?[]" in schemas or ")[]" in schemas

    def wants_a_look(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        if self._shortcuts or not (args and type(args[0]) in _PLAIN) or (_tracers and _is_being_recorded()):
            return True
        if _has_override(overrides.operands_of(args, kwargs) if kwargs or self._takes_lists else args):
            return True
        try:
            for test in self.tests:
                if test is None or test(*args, **kwargs):
                    break
            else:
                return False
        except Exception:  # It will be run again, behind the guard.
            pass
        return True

    def look_first(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # A mode or a subclass goes first. If it makes the call, the call comes by here again.
        if _has_override(operands := overrides.operands_of(args, kwargs)):
            if self._names_its_wrapper:
                return self.original(*args, **kwargs)
            if (outcome := overrides.call(self.wrapper, self.original, args, kwargs)) is not dispatch.UNTOUCHED:
                return outcome
        is_being_recorded = bool(_tracers) and _is_being_recorded()
        if (shortcuts := self._shortcuts) and not is_being_recorded:
            # Where there are other rules, the mended call may be theirs.
            outcome = shortcuts.take(self.wrapper if self.rules[1:] else self.original, args, kwargs, 2)
            if outcome is not dispatch.UNTOUCHED:
                return outcome
            if shortcuts.misses_in_a_row > _MISSES_THAT_COST_A_REFUSAL:
                self._drop_shortcuts()
        if is_being_recorded or not (args and type(args[0]) in _PLAIN):
            tracer = guarded("the test for tracers", tracing.tracer, operands)
            if tracer and tracer is not FAILED:
                return dispatch.attempt(self.rules, Call(self.original, args, kwargs, tracer))
        return dispatch.look_first(self.rules, self.original, args, kwargs) if self.tests else dispatch.UNTOUCHED

    def repair(self, args: tuple[Any, ...], kwargs: dict[str, Any], error: Exception) -> Any:
        if args and not isinstance(args[0], Tensor) and _keeps(type(args[0]), self.path):
            self.alert()
            return self.wrapper(*args[1:], **kwargs)
        if _has_override(operands := overrides.operands_of(args, kwargs)):
            return dispatch.UNTOUCHED
        tracer = guarded("the test for tracers", tracing.tracer, operands)
        call = Call(self.original, args, kwargs, None if tracer is FAILED else tracer)
        if call.tracer:
            guarded("the test for tracers", tracing.drop_refused_node)
        return dispatch.repair(self.rules, call, error, self._add_shortcut)

    def _add_shortcut(self, call: Call, rule: Rule, plan: Plan) -> None:
        if plan.mend:
            kind = late.module("dtype_autofix.intercept.shortcuts").Shortcuts
            shortcuts = self._shortcuts or kind(by_sizes=any(each.is_last_resort for each in self.rules))
            shortcuts.add(self.wrapper.__code__, call, rule, plan)
            self._shortcuts = shortcuts
            self.alert()


def _is_being_recorded() -> bool:
    return ("jit" in _tracers and torch._C._is_tracing()) or (
        "checkpoint" in _tracers and torch._C._len_torch_dispatch_stack() > 0
    )


def _alert_every_builtin(tracer: str, call: Call) -> None:
    """Each kind of tracer needs a look before the call.

    Fake tensors refuse less than real ones, torch.jit.trace does not survive a refusal, and selective checkpointing
    counts a refused call as one that it will meet again.
    """
    if tracer not in _tracers:
        _tracers.add(tracer)
        for target in list(targets.by_wrapper.values()):
            if isinstance(target, Builtin):
                target.alert()


def _watch_for(tracer: str, owner: Any, name: str) -> None:
    if hasattr(owner, name):
        targets.watch(owner, name, dispatch.BEFORE, functools.partial(_alert_every_builtin, tracer))


# Each kind of tracing begins by calling one of these.
engine.when_imported("torch.jit._trace", lambda jit: _watch_for("jit", jit, "_create_interpreter_name_lookup_fn"))
engine.when_imported("torch._subclasses.fake_tensor", lambda fake: _watch_for("graph", fake.FakeTensorMode, "__init__"))
engine.when_imported(
    "torch.utils.checkpoint", lambda module: _watch_for("checkpoint", module, "create_selective_checkpoint_contexts")
)


for _helper in Builtin.wants_a_look, vars(Builtin)["_takes_lists"].func, _is_being_recorded, overrides.operands_of:
    dynamo.skip_frames_of(_helper)


@dynamo.runs_when_traced
def _keeps(kind: type, path: str) -> bool:
    """Whether the class has the wrapper as an attribute. A builtin would not have bound self, but a function does."""
    if kind.__module__ in ("builtins", "torch"):
        return False
    codes = (value.__code__ for owner in kind.__mro__ for value in vars(owner).values() if type(value) is FunctionType)
    return any(code.co_name == path and code.co_filename == __file__ for code in codes)


def _places(original: Function, is_a_variable_function: bool) -> list[tuple[Any, str]]:
    """Every name of the builtin, beginning with the one that it gives for itself."""
    name, home = original.__name__, sys.modules.get(original.__module__)
    places = [(module, name) for module, members in _HOMES.items() if members.get(name) is original]
    places += _aliases_by_id().get(id(original), ())
    if is_a_variable_function:
        places.append((torch._VF, name))
    return sorted(places, key=(home, name).__ne__) if places and places[0][0] is not home else places


@functools.cache
def _aliases_by_id() -> dict[int, list[tuple[Any, str]]]:
    places = defaultdict(list)
    for owner in (*operator.attrgetter(*_NAMESPACES)(torch), getattr(torch.nn.modules.rnn, "_rnn_impls", {})):
        for name, value in (owner if isinstance(owner, dict) else vars(owner)).items():
            if type(value) is BuiltinFunctionType:
                places[id(value)].append((owner, name))
    return places
