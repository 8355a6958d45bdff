"""Makes float16 weights float32 before an optimizer divides their moments by zero."""

from __future__ import annotations

from types import ModuleType

import torch
from torch.utils.weak import WeakIdKeyDictionary

from dtype_autofix.authoring import (
    PREFIX,
    Call,
    Change,
    Decline,
    DeliberateError,
    Plan,
    epsilon,
    master_weights,
    optimizers,
    resumes,
)

from . import PATCH

_reasons_for_refusal = WeakIdKeyDictionary()


def changes(module: ModuleType) -> list[Change]:
    return [optimizers.before_stock_update(_make_weights_float32, when=epsilon.is_at_risk), *resumes.changes()]


def _make_weights_float32(call: Call) -> Plan | None:
    optimizer = call.get("optimizer")
    # Someone who has named this patch wants float32 weights from the first step, whatever the gradients are.
    is_named = PATCH.is_asked_for()
    if optimizer not in _reasons_for_refusal and (is_named or epsilon.would_be_ruined(call)):
        weights = master_weights.trainable(optimizer, [torch.float16])
        if resumes.has_rounded(optimizer, weights):  # torch has no error that could stand, and would ruin them.
            raise DeliberateError(f"{PREFIX} {PATCH.id}: {resumes.refusal()}")
        try:
            return master_weights.plan(optimizer, weights)
        except Decline as reason:
            _reasons_for_refusal[optimizer] = str(reason)
    if optimizer in _reasons_for_refusal:
        call.get("notes")["not repaired"] = _reasons_for_refusal[optimizer]
    return None
