"""Widens ids that are stored in a narrow or unsigned integer dtype to int64, which is exact."""

from __future__ import annotations

import torch

from dtype_autofix.core.events import Repair
from dtype_autofix.intercept.calls import Call, Plan
from dtype_autofix.numerics import casting

from . import generation

_IDS = ("indices", "index", "offsets")
_IGNORED_LABEL = -100


def widen(call: Call, names: tuple[str, ...] = _IDS) -> Plan | None:
    if "one_hot" in call.function.__name__ and not call.args:
        names = ("input",)
    given = {name: ids.dtype for name in names if casting.is_plain(ids := call.get(name))}
    narrow = {name: dtype for name, dtype in given.items() if dtype in casting.IDS and dtype is not torch.int64}
    if not call.tracer and not set(narrow.values()).isdisjoint(generation.UNPROMOTED):
        generation.watch_joins()
    repairs = [Repair("ids", dtype, torch.int64) for dtype in dict.fromkeys(narrow.values())]
    return Plan(repairs, mend=dict.fromkeys(narrow, torch.Tensor.long)) if narrow else None


def widen_bags(call: Call) -> Plan | None:
    return widen(call, ("input", "offsets"))


def widen_labels(call: Call) -> Plan | None:
    """A language model pads its labels with -100, which an unsigned dtype cannot hold."""
    labels = call.get("input")
    if not casting.is_plain(labels) or labels.dtype.is_signed or call.get("value") != _IGNORED_LABEL:
        return None
    plan = widen(call, ("input",))
    # Not as `mend`, which would be used again for another value.
    return plan and Plan(plan.repairs, call=call.replace(input=labels.long()))
