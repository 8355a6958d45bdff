"""Covers the ways of making a tensor that a dispatch mode does not see, or that do not work under one."""

from __future__ import annotations

from typing import Any

import torch

from dtype_autofix.core.gates import has_release
from dtype_autofix.diagnose import mode, operators, origins, places
from dtype_autofix.intercept import rules, targets
from dtype_autofix.intercept.calls import BEFORE, Call, Plan
from dtype_autofix.intercept.guard import guarded
from dtype_autofix.numerics import casting

_CAST = torch.ops.aten._to_copy.default


def watch() -> None:
    changes = [
        rules.after(torch, dict.fromkeys(["tensor", "as_tensor"], "data"), _check_quietly, when=_asks_for_a_half),
        rules.after(torch, {"frombuffer": "buffer"}, _note_origin, when=lambda *_, **__: mode.is_on()),
    ]
    if has_release("torch", "<2.5"):
        targets.add_internal_hook(torch.Tensor, "as_subclass", BEFORE, _pause)
    for change in changes:
        change.apply("diagnose")


def _asks_for_a_half(*_: Any, dtype: Any = None, **__: Any) -> bool:
    return dtype in casting.HALVES and mode.is_on()


def _check_quietly(call: Call) -> None:
    """A rule may pass on a lack of memory, and a check may not."""
    guarded("diagnose", _check_numbers, call)


def _check_numbers(call: Call) -> None:
    """Python's numbers are rounded before any operator runs, so that is checked as a cast."""
    result, operator = call.result, operators.of(_CAST)
    if isinstance(call.get("data"), (int, float, list, tuple, range)) and operators.is_readable(result) and operator:
        exact = call.replace(dtype=torch.float64, device="cpu").run().detach().to(result.device, torch.float32)
        resume = mode.leave()
        try:
            if follow := mode.shadows and mode.shadows.prepare(_CAST, (exact,), {"dtype": result.dtype}):
                follow(result.detach())
            mode.check([operators.Step(operator, (exact,), {"dtype": result.dtype})], result.detach())
        finally:
            resume()


def _note_origin(call: Call) -> None:
    with torch._C.DisableTorchFunction():
        origins.table.set(call.result, origins.Origin(call.result.dtype, places.here(), "from a buffer"))


def _pause(call: Call) -> Plan:
    """These releases cannot give another class to a tensor that has been through a mode."""
    return Plan(cleanup=mode.leave())
