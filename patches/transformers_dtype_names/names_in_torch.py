"""Accepts a dtype's name where torch refuses it, once a config that a newer transformers saved has been read.

Before 4.56 the `dtype` of such a config stays text, and code that was written for later releases hands it to torch.
"""

from __future__ import annotations

import sys
from types import ModuleType
from typing import Any

from dtype_autofix.authoring import Call, Change, Plan, Repair, has_release, on_refusal

_CASTS = ("Tensor.to", "_C._nn._parse_to", "_C._set_default_dtype")
_FACTORIES = (
    *("tensor", "as_tensor", "arange", "linspace", "eye", "empty", "zeros", "ones", "full", "rand", "randn"),
    *(f"{name}_like" for name in ("empty", "zeros", "ones", "full", "rand", "randn")),
    *(f"Tensor.new_{name}" for name in ("tensor", "empty", "zeros", "ones", "full")),
)
_names: set[str] = set()


def changes(torch: ModuleType) -> list[Change]:
    table = dict.fromkeys([*_CASTS, *_FACTORIES], "") if has_release("torch", ">=1.13") else {}
    return [on_refusal(torch, table, _read_names)]


def note_config(settings: dict[str, Any]) -> None:
    if isinstance(name := settings.get("dtype"), str):
        _names.add(name)
    for value in settings.values():
        if isinstance(value, dict):
            note_config(value)


def _read_names(call: Call) -> Plan | None:
    torch = sys.modules["torch"]
    given: dict[Any, Any] = {**dict(enumerate(call.args)), **call.kwargs}
    named = {place: getattr(torch, name, None) for place, name in given.items() if type(name) is str and name in _names}
    dtypes = {place: dtype for place, dtype in named.items() if isinstance(dtype, torch.dtype)}
    repairs = [Repair("a dtype's name from a config file", "str", dtype) for dtype in dtypes.values()]
    return Plan(repairs, call=call.replace(dtypes)) if dtypes else None
