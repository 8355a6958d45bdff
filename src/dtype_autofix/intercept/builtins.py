"""The target for one of torch's builtins, or a method of Tensor, which is wrapped under every name that it has."""

from __future__ import annotations

import functools
import operator
import sys
from collections import defaultdict
from collections.abc import Iterable
from types import BuiltinFunctionType, FunctionType
from typing import Any

import torch
from torch import Tensor
from torch._C import _is_tracing, _len_torch_dispatch_stack
from torch.overrides import has_torch_function

from dtype_autofix.context import dynamo, shards, tracers
from dtype_autofix.core.tensors import tensors_in
from dtype_autofix.intercept import dispatch, overrides, targets, wrapper
from dtype_autofix.intercept.calls import UNTOUCHED, Call, Function, Plan, Rule
from dtype_autofix.intercept.guard import FAILED, guarded
from dtype_autofix.intercept.replay import Replays

_NAMESPACES = "functional nn.functional linalg fft special sparse _C _C._nn _C._linalg _C._fft _C._special _C._sparse"
_USUAL_FIRST_ARGUMENTS = frozenset([Tensor, torch.nn.Parameter, list, tuple, torch.Size, int, float, str])
_HIDDEN_FROM_MODES = ("from_numpy", "frombuffer")
_tracers_have_been_used = _meshes_have_been_made = False


class Builtin(targets.Target):
    is_a_builtin = True

    def __init__(self, owner: Any, name: str, original: Function) -> None:
        is_a_method, own_name = isinstance(owner, type), original.__name__
        is_a_variable_function = getattr(torch._C._VariableFunctions, own_name, None) is original
        self._dispatches_by_name = not (is_a_variable_function or type(original) is FunctionType)
        """Whether torch itself tells modes and subclasses of the wrapper. For the others, see overrides.py."""
        self._replays = Replays()
        self.original, self.path = original, f"Tensor.{name}" if is_a_method else own_name
        self.places = (not is_a_method and _places(original, is_a_variable_function)) or [(owner, name)]
        self.wrapper = wrapper.build(self, original, self.path)
        home, name_at_home = self.places[0]
        # pickle and fx find a function by these.
        self.wrapper.__module__ = "torch._tensor" if is_a_method else home.__name__
        self.wrapper.__qualname__ = self.path if is_a_method else name_at_home

    def set_rules(self, rules: Iterable[Rule]) -> None:
        self._replays.forget()
        super().set_rules(rules)

    def choose_test(self) -> None:
        if self.watching_rules or self._replays.known or _tracers_have_been_used or _meshes_have_been_made:
            self.needs_precheck = self._is_wanted
        else:
            self.needs_precheck = None if self._dispatches_by_name else overrides.may_apply

    @dynamo.skip_frames_of
    def _is_wanted(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        if self._replays.known or not args or type(args[0]) not in _USUAL_FIRST_ARGUMENTS:
            return True
        if _tracers_have_been_used and not dynamo.is_tracing() and (_is_tracing() or _len_torch_dispatch_stack()):
            return True
        if _meshes_have_been_made and any(map(shards.is_sharded, overrides.operands_of(args, kwargs))):
            return True
        # This comes first, since a mode would see what a test reads.
        may_be_overridden = has_torch_function(args) if self._dispatches_by_name else overrides.may_apply(args, kwargs)
        return may_be_overridden or dispatch.any_wants(self.watching_rules, args, kwargs)

    def precheck(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # A mode or a subclass goes first. If it makes the call, the call comes by here again.
        if self._is_overridden(args, kwargs):
            return UNTOUCHED if self._dispatches_by_name else overrides.call(self.wrapper, self.original, args, kwargs)
        if self._replays.known:
            # Where there are other rules, the mended call may be theirs.
            outcome = self._replays.run(self.wrapper if self.rules[1:] else self.original, args, kwargs)
            if outcome is not UNTOUCHED:
                return outcome
            self.choose_test()
        return dispatch.run_before_rules(self.rules, Call(self.original, args, kwargs, _tracer_of(args, kwargs)))

    def repair(self, args: tuple[Any, ...], kwargs: dict[str, Any], error: Exception) -> Any:
        if self._is_overridden(args, kwargs):
            return UNTOUCHED
        call = Call(self.original, args, kwargs, _tracer_of(args, kwargs))
        if call.tracer == "checkpoint" and tracers.is_checkpointings_own(error):
            return UNTOUCHED
        if call.tracer:
            guarded("the test for tracers", tracers.drop_refused_node)
        return dispatch.repair(self.rules, call, error, self._add_replay)

    def _is_overridden(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        if self.path == "Tensor.__setitem__" and not tracers.MODES_SEE_INDEXING:
            return any(type(each) not in (Tensor, torch.nn.Parameter) for each in tensors_in(args))
        return self.path not in _HIDDEN_FROM_MODES and overrides.may_apply(args, kwargs)

    def _add_replay(self, call: Call, rule: Rule, plan: Plan) -> None:
        self._replays.add(call, rule, plan)
        self.choose_test()


def expect_tracers(call: Call) -> None:
    """Each kind of tracer needs a look before the call.

    Fake tensors refuse less than real ones, torch.jit.trace does not survive a refusal, and selective checkpointing
    counts a refused call as one that it will see again.
    """
    global _tracers_have_been_used
    if not _tracers_have_been_used:
        _tracers_have_been_used = True
        _choose_tests()


def expect_shards(call: Call) -> None:
    """So does a DTensor. It may gather an operand before its kernel refuses, which the cast by hand would not do."""
    global _meshes_have_been_made
    if not _meshes_have_been_made:
        _meshes_have_been_made = True
        _choose_tests()


def _choose_tests() -> None:
    for target in list(targets.by_wrapper.values()):
        target.choose_test()


def _tracer_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
    tracer = guarded("the test for tracers", tracers.tracer_of, overrides.operands_of(args, kwargs))
    return None if tracer is FAILED else tracer


def _places(original: Function, is_a_variable_function: bool) -> list[targets.Place]:
    """Every name of the builtin, beginning with the one that it gives for itself."""
    own = (sys.modules.get(original.__module__), original.__name__)
    places = [*_places_by_id().get(id(original), ()), *([(torch._VF, own[1])] if is_a_variable_function else [])]
    return sorted(places, key=lambda place: place != own)


@functools.cache
def _places_by_id() -> dict[int, list[targets.Place]]:
    places = defaultdict(list)
    modules = operator.attrgetter(*_NAMESPACES.split())(torch)
    for owner in torch, *modules, getattr(torch.nn.modules.rnn, "_rnn_impls", {}):
        for name, value in (owner if isinstance(owner, dict) else vars(owner)).items():
            if type(value) is BuiltinFunctionType:
                places[id(value)].append((owner, name))
    return places
