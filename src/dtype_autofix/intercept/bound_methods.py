"""Keeps a wrapped method of a tensor, such as `x.fill_`, bound to that tensor when it is deep-copied.

`copy` leaves a builtin method as it is, but copies the owner of a Python method. It has one table for that, by type.
"""

from __future__ import annotations

import copy
import functools
from types import MethodType
from typing import Any

from dtype_autofix.intercept import targets


@functools.cache
def keep_bound_in_copies() -> None:
    copiers = vars(copy)["_deepcopy_dispatch"]
    copy_a_python_method = copiers[MethodType]
    builtins = {
        id(target.wrapper) for target in targets.by_wrapper.values() if not hasattr(target.original, "__code__")
    }

    def copy_a_method(method: MethodType, memo: dict[int, Any]) -> Any:
        return method if id(method.__func__) in builtins else copy_a_python_method(method, memo)

    targets.put((copiers, MethodType), copy_a_method)  # type: ignore[arg-type]
