"""Lets transformers' JSON writers take dtypes, NumPy values and tensors.

Each writer's module gets its own view of `json`. The real one stays as it is, because libraries probe it.
This file must not import torch: tokenizers and configs are used without it.
"""

from __future__ import annotations

import contextlib
import io
import sys
from types import ModuleType
from typing import Any

from dtype_autofix.authoring import Call, Change, Plan, Repair, View, dtype_name, on_refusal


def changes(module: ModuleType) -> list[Change]:
    if not hasattr(module, "json"):  # Which modules write JSON differs between releases.
        return []
    view = View(module, "json", "dumps", "dump")
    return [
        on_refusal(view, {"dumps": "obj"}, _mend_values, is_an_operator=False),
        on_refusal(view, {"dump": "obj fp"}, _write_the_rest, is_an_operator=False),
        view,
    ]


def _mend_values(call: Call) -> Plan | None:
    found: dict[str, str] = {}
    plain = _plain(call.get("obj"), found) if isinstance(call.error, TypeError) else None
    repairs = [Repair("a value that JSON has no form for", kind, used) for kind, used in found.items()]
    return Plan(repairs, call=call.replace(obj=plain)) if found else None


def _write_the_rest(call: Call) -> Plan | None:
    """`dump` streams, so the text up to the value that it refused is in the file already."""
    if (plan := _mend_values(call)) is None or plan.call is None:
        return None
    written, whole = io.StringIO(), io.StringIO()
    with contextlib.suppress(TypeError):
        call.replace(fp=written).run()
    try:
        plan.call.replace(fp=whole).run()
    except TypeError:
        return None
    rest = whole.getvalue().removeprefix(written.getvalue())
    if written.getvalue() + rest != whole.getvalue():
        return None
    return Plan(plan.repairs, call=Call(call.get("fp").write, (rest,), {}), finish=lambda count: None)


def _plain(value: Any, found: dict[str, str]) -> Any:
    if isinstance(value, dict):
        return {_plain_key(key, found): _plain(item, found) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_plain(item, found) for item in value]
    if isinstance(value, (str, int, float)):  # np.float64 and np.str_ among them, which JSON takes.
        return value
    plain = _converted(value)
    if plain is value:
        return value
    found[type(value).__name__] = type(plain).__name__
    return _plain(plain, found)


def _plain_key(key: Any, found: dict[str, str]) -> Any:
    return key if isinstance(key, tuple) else _plain(key, found)


def _converted(value: Any) -> Any:
    torch, numpy = sys.modules.get("torch"), sys.modules.get("numpy")
    if torch and isinstance(value, torch.dtype):
        return dtype_name(value)
    if torch and isinstance(value, torch.Tensor):
        return value.tolist()
    if numpy and (isinstance(value, numpy.dtype) or (isinstance(value, type) and issubclass(value, numpy.generic))):
        return numpy.dtype(value).name
    if numpy and isinstance(value, (numpy.ndarray, numpy.generic)):
        plain = value.tolist()
        return value if isinstance(plain, numpy.generic) else plain  # np.longdouble has no Python form.
    return value
