"""Warns, once for each optimizer, when it is about to divide float16 moments by zero."""

from __future__ import annotations

import weakref
from typing import Any

import torch

from dtype_autofix.core.events import Concern
from dtype_autofix.intercept import guard
from dtype_autofix.intercept.calls import Call
from dtype_autofix.numerics import epsilon

from . import PATCH

_warned: weakref.WeakSet[Any] = weakref.WeakSet()


def needs_a_look(optimizer: Any) -> bool:
    return epsilon.is_at_risk(optimizer) and optimizer not in _warned


def warn(call: Call) -> None:
    optimizer = call.get("optimizer")
    if not (epsilon.is_at_risk(optimizer) and epsilon.would_be_ruined(call)):
        return
    reason = call.get("notes").get("not repaired", "torch_fp16_master_weights would repair this, but it is off.")
    message = (
        f"{type(optimizer).__name__} is about to ruin float16 weights with no error, because its second moment and "
        f"its eps are both 0 in float16. Not repaired: {reason}"
    )
    concern = Concern("warning", "the trainable weights", torch.float16, message)
    guard.warn_of(PATCH.id, concern)
    _warned.add(optimizer)
