"""Finds float16 weights whose optimizer divides by an epsilon that is zero in float16."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from dtype_autofix.tensors import master_weights, tracing

_LARGEST_THAT_ROUNDS_TO_ZERO = 2.0**-25

Rule = Callable[[Any, list[nn.Parameter]], None]
# The warning comes last, so that it has nothing to say about weights that were repaired.
_rules: dict[str, Rule | None] = {"repair": None, "warn": None}
_checked: weakref.WeakSet[Any] = weakref.WeakSet()
_hook: Any = None


@dataclass
class AtFirstStep:
    """Not when the optimizer is built: DeepSpeed and others swap in float32 weights after that."""

    stage: str
    rule: Rule

    def apply(self, patch_id: str) -> bool:
        global _hook
        _hook = _hook or register_optimizer_step_pre_hook(tracing.no_frame_of_its_own(_check, torch.nn.functional.relu))
        is_new = _rules[self.stage] is None
        _rules[self.stage] = self.rule
        return is_new

    def undo(self) -> None:
        _rules[self.stage] = None


def _check(optimizer: Any, args: Any, kwargs: Any) -> None:
    if tracing.dynamo_is_tracing() or optimizer in _checked:
        return
    for rule in _rules.values():
        if rule is not None and (weights := at_risk(optimizer)):
            rule(optimizer, weights)
    _checked.add(optimizer)


def at_risk(optimizer: Any) -> list[nn.Parameter]:
    # Others (bitsandbytes, apex, Adafactor) keep float32 moments or master weights of their own.
    stepper = next(kind for kind in type(optimizer).__mro__ if "step" in vars(kind))
    if not f"{stepper.__module__}.{stepper.__name__}".startswith(("torch.optim.", "transformers.optimization.AdamW")):
        return []
    epsilons = [group.get("eps") for group in optimizer.param_groups if _has_float16(group)]
    if any(isinstance(eps, float) and eps <= _LARGEST_THAT_ROUNDS_TO_ZERO for eps in epsilons):
        return master_weights.trainable(optimizer, [torch.float16])
    return []


def _has_float16(group: dict[str, Any]) -> bool:
    return any(weight.dtype is torch.float16 and weight.requires_grad for weight in group["params"])
