"""Rules for three moments of an optimizer's step. Each optimizer has a `step` of its own, so these come from hooks.

A step that is being compiled is not looked at, since that would break its graph.
"""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import torch
import wrapt
from torch.optim.optimizer import (
    Optimizer,
    _global_optimizer_pre_hooks,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from dtype_autofix.context import dynamo
from dtype_autofix.intercept import dispatch, targets
from dtype_autofix.intercept.calls import BEFORE, Call, Decide, Function, Rule
from dtype_autofix.intercept.guard import FAILED, guarded
from dtype_autofix.intercept.hooks import PERMANENT, Hooks
from dtype_autofix.source import stack

_STOCK_MODULES = ("torch.optim.", "transformers.optimization")


class _Moment(targets.RuleSet):
    """Its rules see a call of `optimizer` and `notes`, in which they can leave findings for each other."""

    def is_wanted_for(self, optimizer: Any) -> bool:
        return dispatch.any_wants(self.rules, (optimizer, None), {})

    def arrive(self, optimizer: Any) -> None:
        dispatch.run_before_rules(self.rules, Call(_go_on, (optimizer, {}), {}))


def _go_on(optimizer: Any, notes: dict[str, Any]) -> None:
    """The step goes on by itself, so a plan has no call to make."""


_gradients_are_ready, _stock_update_begins, _step_has_ended = _Moment(), _Moment(), _Moment()


class _AddRule:
    def __init__(self, moment: _Moment, decide: Decide, when: Callable[[Any], bool], is_last: bool = False) -> None:
        self._moment, self._when = moment, when
        self._rule = Rule(BEFORE, decide, self._is_wanted, is_last_resort=is_last)

    def _is_wanted(self, optimizer: Any, notes: Any) -> bool:
        with torch._C.DisableTorchFunction():  # A mode would see each dtype that is read.
            return hasattr(optimizer, "param_groups") and self._when(optimizer)

    def apply(self, patch_id: str) -> None:
        _add_hooks()
        self.add_rule(patch_id)

    def add_rule(self, patch_id: str) -> None:
        self._moment.add_rule(self._rule._replace(names=("optimizer", "notes"), patch=patch_id))

    def undo(self, patch_id: str) -> None:
        self._moment.remove_rules_of(patch_id)


def before_update(decide: Decide, *, when: Callable[[Any], bool]) -> _AddRule:
    """As any optimizer's step begins or, in a step with a closure, each time that the closure has run."""
    return _AddRule(_gradients_are_ready, decide, when)


def hook_before_update(hooks: Hooks, decide: Decide, when: Callable[[Any], bool]) -> None:
    """Like `before_update`, for a rule that belongs to no patch."""
    (change := before_update(decide, when=when)).add_rule(hooks.name)
    hooks.on_close(change.undo, hooks.name)
    if _before_step not in _global_optimizer_pre_hooks.values():  # No patch has put it there.
        hooks.on_close(register_optimizer_step_pre_hook(_before_step).remove)


def before_stock_update(decide: Decide, *, when: Callable[[Any], bool], is_last_resort: bool = False) -> _AddRule:
    """As the code of torch or transformers is about to update the weights with an epsilon.

    That is later than `before_update`: a subclass or a hook may swap in float32 weights of its own until then.
    """
    return _AddRule(_stock_update_begins, decide, when, is_last_resort)


def after_step(decide: Decide, *, when: Callable[[Any], bool]) -> _AddRule:
    return _AddRule(_step_has_ended, decide, when)


def stock_classes(module: ModuleType) -> list[Any]:
    """The optimizers that the module defines with a `step` of their own."""
    classes = [kind for kind in vars(module).values() if isinstance(kind, type) and kind is not Optimizer]
    own = [kind for kind in classes if kind.__module__.startswith(module.__name__)]
    return [kind for kind in own if issubclass(kind, Optimizer) and "step" in vars(kind)]


def stock_update_functions() -> Iterator[tuple[ModuleType, str]]:
    """Yield the functions such as `torch.optim.adam.adam`, which take lists of weights and of gradients first."""
    for kind in stock_classes(torch.optim):
        module, name = sys.modules[kind.__init__.__module__], kind.__name__.lower()
        if inspect.isfunction(vars(module).get(name)):
            yield module, name


def stock_class_of(optimizer: Any) -> type | None:
    """The class of torch or transformers whose `step` the optimizer has. Other optimizers may keep float32 state."""
    for kind in type(optimizer).__mro__:
        step = inspect.unwrap(vars(kind)["step"]) if "step" in vars(kind) else None
        is_stock = kind.__module__.startswith(_STOCK_MODULES)
        # torch copies an inherited step into the subclass. On torch 2.0 a stock step has its decorator's name.
        own_names = (f"{kind.__name__}.step", *(["._use_grad"] if is_stock else []))
        if step is not None and step.__qualname__.endswith(own_names):
            return kind if is_stock else None
    return None


def closure_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    closure = args[1] if len(args) > 1 else kwargs.get("closure")
    return closure if callable(closure) else None


def is_inside_a_step() -> bool:
    """Whether an optimizer's `step` is on the stack."""
    return any(
        frame.f_code.co_name == "wrapper" and stack.module_name(frame) == "torch.optim.optimizer"
        for frame in stack.frames()
    )


def is_inside_a_closure() -> bool:
    """Whether the closure of a step that some rule follows is on the stack."""
    return any(frame.f_code.co_name == "run_and_arrive" and stack.is_ours(frame) for frame in stack.frames())


def saved_states(optimizer: Any, checkpoint: dict[str, Any]) -> Iterator[tuple[Any, dict[str, Any]]]:
    """Each weight with its state in the checkpoint, which knows weights only by their numbers."""
    weights = (weight for group in optimizer.param_groups for weight in group["params"])
    numbers = (number for group in checkpoint.get("param_groups", ()) for number in group["params"])
    return ((weight, checkpoint["state"][n]) for weight, n in zip(weights, numbers) if n in checkpoint["state"])


@functools.cache
def _add_hooks() -> None:
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)
    for kind in stock_classes(torch.optim):
        if "_init_group" in vars(kind) and "eps" in inspect.signature(kind).parameters:
            PERMANENT.add(kind, "_init_group", BEFORE, _begin_stock_update, _is_first_wanted_group)


@dynamo.skip_frames_of
def _before_step(optimizer: Any, args: Any, kwargs: Any) -> Any:
    if dynamo.is_tracing():
        return None
    arguments = dynamo.call_without_dynamo(guarded, "the hook on optimizers", _begin_step, optimizer, args, kwargs)
    return None if arguments is FAILED else arguments


@dynamo.skip_frames_of
def _after_step(optimizer: Any, args: Any, kwargs: Any) -> None:
    if not dynamo.is_tracing():
        dynamo.call_without_dynamo(_step_has_ended.arrive, optimizer)


def _begin_step(optimizer: Any, args: Any, kwargs: Any) -> Any:
    """Returns the step's new arguments, if its closure has to be followed."""
    moments = [_gradients_are_ready]
    if not hasattr(type(optimizer), "_init_group") and stock_class_of(optimizer):  # It has no later moment.
        moments.append(_stock_update_begins)
    moments = [moment for moment in moments if moment.is_wanted_for(optimizer)]

    def arrive() -> None:
        for moment in moments:
            moment.arrive(optimizer)

    def run_and_arrive(wrapped: Function, instance: Any, more: Any, keywords: Any) -> Any:
        loss = wrapped(*more, **keywords)
        dynamo.call_without_dynamo(arrive)
        return loss

    if not moments or (closure := closure_of(args, kwargs)) is None:
        arrive()
        return None
    closure = wrapt.FunctionWrapper(closure, run_and_arrive)
    return ((args[0], closure, *args[2:]), kwargs) if len(args) > 1 else (args, {**kwargs, "closure": closure})


def _is_first_wanted_group(optimizer: Any, group: Any = None, *_: Any, **__: Any) -> bool:
    """torch's steps call `_init_group` for each group, once the closure has run. Dynamo runs it as it compiles."""
    is_first = any(each is group for each in optimizer.param_groups[:1])
    return is_first and not dynamo.translator() and _stock_update_begins.is_wanted_for(optimizer)


def _begin_stock_update(call: Call) -> None:
    """A subclass's own step may use `_init_group` too, and then compute in any dtype."""
    if any(frame.f_code.co_name == "step" and "torch.optim." in stack.module_name(frame) for frame in stack.frames()):
        _stock_update_begins.arrive(call.args[0])
