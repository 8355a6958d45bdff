"""Warns, once, when an optimizer is about to divide float16 moments by zero."""

from __future__ import annotations

from types import ModuleType
from typing import Any

from dtype_autofix.core.engine import Change
from dtype_autofix.intercept import dispatch, guard
from dtype_autofix.numerics import epsilon

from . import PATCH

_warned = False


def changes(module: ModuleType) -> list[Change]:
    # After any repair, so that it has nothing to say about weights that are float32 by now.
    return [*epsilon.at_first_step(dispatch.AFTER, _warn)]


def _warn(optimizer: Any, weights: list[Any]) -> None:
    global _warned
    if not _warned:
        guard.warn_of(
            PATCH.id,
            f"{type(optimizer).__name__} steps {len(weights)} float16 tensors with an eps that is 0 in float16, so "
            "they can become NaN or inf with no error. DTYPE_AUTOFIX_ENABLE=torch_fp16_master_weights repairs this.",
        )
        _warned = True
