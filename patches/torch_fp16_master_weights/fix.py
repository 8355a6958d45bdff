"""Makes float16 weights float32 before an optimizer divides their moments by zero."""

from __future__ import annotations

import weakref
from typing import Any

import torch

from dtype_autofix.core import registry
from dtype_autofix.intercept.calls import Call, Decline, Plan
from dtype_autofix.numerics import epsilon, master_weights

from . import PATCH

_reasons_for_refusal: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()


def make_weights_float32(call: Call) -> Plan | None:
    optimizer = call.get("optimizer")
    # Someone who has named this patch wants float32 weights from the first step, whatever the gradients are.
    is_named = PATCH.is_asked_for(registry.current_settings())
    if optimizer not in _reasons_for_refusal and (is_named or epsilon.would_be_ruined(call)):
        try:
            return master_weights.plan(optimizer, master_weights.trainable(optimizer, [torch.float16]))
        except Decline as reason:
            _reasons_for_refusal[optimizer] = str(reason)
    if optimizer in _reasons_for_refusal:
        call.get("notes")["not repaired"] = _reasons_for_refusal[optimizer]
    return None
