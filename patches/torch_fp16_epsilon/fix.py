"""Warns, once, when an optimizer is about to divide float16 moments by zero."""

from __future__ import annotations

from types import ModuleType
from typing import Any

from dtype_autofix import notices
from dtype_autofix.tensors import epsilon
from dtype_autofix.wrapping import Change

from . import PATCH

_warned = False


def changes(module: ModuleType) -> list[Change]:
    return [epsilon.AtFirstStep("warn", _warn)]


def _warn(optimizer: Any, weights: list[Any]) -> None:
    global _warned
    if not _warned:
        notices.warning_of(
            PATCH.id,
            f"{type(optimizer).__name__} steps {len(weights)} float16 tensors with an eps that is 0 in float16, so "
            "they can become NaN or inf with no error. DTYPE_AUTOFIX_ENABLE=torch_fp16_master_weights repairs this.",
        )
        _warned = True
