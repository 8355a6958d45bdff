"""Warns, once for each optimizer, when it is about to divide float16 moments by zero."""

from __future__ import annotations

from types import ModuleType
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from dtype_autofix.authoring import Call, Change, Diagnostic, epsilon, optimizers, warn_of

from . import PATCH

_warned = WeakIdKeyDictionary()


def changes(module: ModuleType) -> list[Change]:
    # It runs after any repair, so that it has nothing to say about weights that are float32 by now.
    return [optimizers.before_stock_update(_warn, when=_needs_a_look, is_last_resort=True)]


def _needs_a_look(optimizer: Any) -> bool:
    return epsilon.is_at_risk(optimizer) and optimizer not in _warned


def _warn(call: Call) -> None:
    optimizer = call.get("optimizer")
    if not epsilon.would_be_ruined(call):
        return
    reason = call.get("notes").get("not repaired", "torch_fp16_master_weights would repair this, but it is off.")
    message = (
        f"{type(optimizer).__name__} is about to ruin float16 weights with no error, because its second moment and "
        f"its eps are both 0 in float16. Not repaired: {reason}"
    )
    diagnostic = Diagnostic("warning", "the trainable weights", torch.float16, message)
    warn_of(PATCH.id, diagnostic)
    _warned[optimizer] = True
