"""Keeps a wrapped method of a tensor, such as `x.fill_`, bound to that tensor when it is deep-copied.

`copy` leaves a builtin method as it is, but copies the owner of a Python method. It has one table for that, by type.
"""

from __future__ import annotations

import copy
import functools
from types import MethodType
from typing import Any

from dtype_autofix.intercept import targets
from dtype_autofix.intercept.calls import Function
from dtype_autofix.intercept.hooks import Hooks


def keep_bound_in_copies(hooks: Hooks) -> None:
    copiers = vars(copy)["_deepcopy_dispatch"]
    hooks.replace(copiers, MethodType, functools.partial(_copy_a_method, copiers[MethodType]))


def _copy_a_method(copy_a_python_method: Function, method: MethodType, memo: dict[int, Any]) -> Any:
    original = targets.builtin_behind(method.__func__)
    return method if original and not hasattr(original, "__code__") else copy_a_python_method(method, memo)
