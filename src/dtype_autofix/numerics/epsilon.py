"""Finds float16 weights whose optimizer divides by an epsilon that is zero in float16."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from dtype_autofix.intercept import optimizers
from dtype_autofix.intercept.calls import Call, Plan
from dtype_autofix.intercept.rules import AddRule
from dtype_autofix.numerics import master_weights

_LARGEST_THAT_ROUNDS_TO_ZERO = 2.0**-25


def at_first_step(stage: str, decide: Callable[[Any, list[nn.Parameter]], Plan | None]) -> list[AddRule]:
    """Not when the optimizer is built: DeepSpeed and others swap in float32 weights after that."""
    checked: weakref.WeakSet[Any] = weakref.WeakSet()

    def check(call: Call) -> Plan | None:
        optimizer = call.get("optimizer")
        weights = at_risk(optimizer)
        plan = decide(optimizer, weights) if weights else None
        checked.add(optimizer)
        return plan

    return optimizers.before_step(stage, check, when=lambda optimizer: optimizer not in checked)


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
