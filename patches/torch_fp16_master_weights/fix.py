"""Makes float16 weights float32 before an optimizer divides their moments by zero."""

from __future__ import annotations

from types import ModuleType
from typing import Any

from dtype_autofix.tensors import epsilon, master_weights
from dtype_autofix.wrapping import Change

from . import PATCH


def changes(module: ModuleType) -> list[Change]:
    return [epsilon.AtFirstStep("repair", _upcast), master_weights.keep_loaded_state()]


def _upcast(optimizer: Any, weights: list[Any]) -> None:
    if master_weights.obstacle(optimizer, weights) is None:
        master_weights.upcast(PATCH.id, optimizer, weights)
