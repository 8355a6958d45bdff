"""Makes the moment before any optimizer's step a target. Each optimizer has a `step` of its own, so this is a hook."""

from __future__ import annotations

import sys
from typing import Any

from torch.optim.optimizer import register_optimizer_step_pre_hook

from dtype_autofix.intercept import dynamo
from dtype_autofix.intercept.calls import Function, Rule
from dtype_autofix.intercept.rules import AddRule, Decide
from dtype_autofix.intercept.targets import Target


def step_begins(optimizer: Any, args: Any, kwargs: Any) -> None:
    pass


class _Hook(Target):
    _handle: Any = None

    def bind(self) -> None:
        super().bind()
        self._handle = self._handle or register_optimizer_step_pre_hook(self.wrapper)

    def unbind(self) -> None:
        super().unbind()
        if self._handle:
            self._handle = self._handle.remove()


def before_step(stage: str, decide: Decide, when: Function) -> list[AddRule]:
    """`when` takes the optimizer. A step that is being compiled is not looked at, since that would break its graph."""
    rule = Rule("", stage, (), decide, lambda optimizer, *_: not dynamo.is_tracing() and when(optimizer))
    return [AddRule(sys.modules[__name__], "step_begins", rule, _Hook)]
