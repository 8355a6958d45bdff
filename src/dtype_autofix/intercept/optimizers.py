"""Makes two moments of every optimizer's step into targets. Each optimizer has a `step` of its own, so these are hooks.

A step that is being compiled is not looked at, since that would break its graph.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Iterator
from typing import Any

from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from dtype_autofix.intercept import dispatch, dynamo, late, targets
from dtype_autofix.intercept.calls import Function, Rule
from dtype_autofix.intercept.guard import FAILED, guarded
from dtype_autofix.intercept.rules import AddRule, Decide

_STOCK_MODULES = ("torch.optim.", "transformers.optimization")


def gradients_are_ready(optimizer: Any, notes: dict[str, Any]) -> None:
    """The weights are about to be updated. The rules for one update can leave `notes` for each other."""


def step_has_ended(optimizer: Any) -> None:
    pass


def before_update(decide: Decide, when: Function, stage: str = dispatch.BEFORE) -> list[AddRule]:
    """`when` takes the optimizer. A step with a closure gets here each time that the closure has run."""
    rule = Rule("", stage, ("optimizer", "notes"), decide, lambda optimizer, *_: when(optimizer))
    return [AddRule(rule, [(sys.modules[__name__], "gradients_are_ready")], _BeforeHook)]


def after_step(decide: Decide, when: Function) -> list[AddRule]:
    rule = Rule("", dispatch.BEFORE, ("optimizer",), decide, when)
    return [AddRule(rule, [(sys.modules[__name__], "step_has_ended")], _AfterHook)]


def closure_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    closure = args[1] if len(args) > 1 else kwargs.get("closure")
    return closure if callable(closure) else None


def saved_states(optimizer: Any, checkpoint: dict[str, Any]) -> Iterator[tuple[Any, dict[str, Any]]]:
    """Each weight with its state in the checkpoint, which knows weights only by their numbers."""
    weights = (weight for group in optimizer.param_groups for weight in group["params"])
    numbers = (number for group in checkpoint.get("param_groups", ()) for number in group["params"])
    return ((weight, checkpoint["state"][n]) for weight, n in zip(weights, numbers) if n in checkpoint["state"])


def stock_class_of(optimizer: Any, through_subclasses: bool = False) -> type | None:
    """The class of torch or transformers whose `step` does the work. Other optimizers may keep float32 state."""
    for kind in type(optimizer).__mro__:
        step = inspect.unwrap(vars(kind)["step"]) if "step" in vars(kind) else None
        is_stock = kind.__module__.startswith(_STOCK_MODULES)
        # torch copies an inherited step into the subclass. On torch 2.0 a stock step has its decorator's name.
        own_names = (f"{kind.__name__}.step", *(["._use_grad"] if is_stock else []))
        if step is None or not step.__qualname__.endswith(own_names):
            continue
        if is_stock:
            return kind
        if not (through_subclasses and "step" in step.__code__.co_names):
            break
    return None


class _BeforeHook(targets.PythonFunction):
    _handle: Any = None
    _register = staticmethod(register_optimizer_step_pre_hook)

    def bind(self) -> None:
        super().bind()
        dynamo.skip_frames_of(self._hook)
        self._handle = self._handle or self._register(self._hook)

    def unbind(self) -> None:
        super().unbind()
        if self._handle:
            self._handle = self._handle.remove()

    def _hook(self, optimizer: Any, args: Any, kwargs: Any) -> Any:
        if dynamo.is_tracing() or not dynamo.outside(self._wants_a_look, optimizer):
            return None
        arguments = dynamo.outside(guarded, "the hook on optimizers", self._look, optimizer, args, kwargs)
        return None if arguments is FAILED else arguments

    def _wants_a_look(self, optimizer: Any) -> bool:
        """Nearly every step gets no further than this."""
        try:
            for test in self.tests:
                if test is None or test(optimizer):
                    return True
        except Exception:  # It will be run again, behind the guard.
            return True
        return False

    def _look(self, optimizer: Any, args: Any, kwargs: Any) -> Any:
        closure = closure_of(args, kwargs)
        if closure is None:
            return self.wrapper(optimizer, {})

        def run_and_look(wrapped: Function, instance: Any, more: Any, keywords: Any) -> Any:
            loss = wrapped(*more, **keywords)
            self.wrapper(optimizer, {})
            return loss

        closure = late.module("wrapt").FunctionWrapper(closure, run_and_look)
        return ((args[0], closure, *args[2:]), kwargs) if len(args) > 1 else (args, {**kwargs, "closure": closure})


class _AfterHook(_BeforeHook):
    _register = staticmethod(register_optimizer_step_post_hook)

    def _look(self, optimizer: Any, args: Any, kwargs: Any) -> Any:
        return self.wrapper(optimizer)
