"""Makes float16 weights float32 before an optimizer divides their moments by zero."""

from __future__ import annotations

from types import ModuleType

from dtype_autofix.core.engine import Change
from dtype_autofix.intercept import dispatch
from dtype_autofix.numerics import epsilon, loaded_moments, master_weights


def changes(module: ModuleType) -> list[Change]:
    return [*epsilon.at_first_step(dispatch.BEFORE, master_weights.plan), *loaded_moments.changes()]
