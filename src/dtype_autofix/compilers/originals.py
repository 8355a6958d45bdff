"""The builtin behind each wrapper. All of them are in place by the time that a compiler asks."""

from __future__ import annotations

import functools
from typing import Any

from dtype_autofix.intercept import targets
from dtype_autofix.intercept.calls import Function


@functools.cache
def by_wrapper() -> dict[Function, Function]:
    return {target.wrapper: target.original for target in targets.by_wrapper.values() if target.is_a_builtin}


@functools.cache
def _by_id() -> dict[int, Function]:
    return {id(wrapper): original for wrapper, original in by_wrapper().items()}


def of(value: Any) -> Function | None:
    """None for anything but a wrapper. The value need not be hashable."""
    return _by_id().get(id(value))
