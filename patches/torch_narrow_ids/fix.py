"""Widens ids that are stored in a narrow or unsigned integer dtype to int64, which is exact."""

from __future__ import annotations

from types import ModuleType

import torch

from dtype_autofix.core.engine import Change
from dtype_autofix.core.events import Repair
from dtype_autofix.intercept.calls import Call, Plan
from dtype_autofix.intercept.rules import on_refusal, spellings
from dtype_autofix.numerics import casting

_IDS = ("indices", "index", "offsets")
_IGNORED_LABEL = -100
_LOOK_UPS = {
    "embedding": "weight indices",
    "embedding_renorm_": "weight indices",
    "nn.functional.one_hot": "indices",
    **spellings(
        torch,
        "gather index_select scatter scatter_add scatter_reduce index_add index_copy index_fill",
        "input dim index",
    ),
    **spellings(torch, "take_along_dim", "input indices"),
}


def changes(module: ModuleType) -> list[Change]:
    return [
        *on_refusal(torch, _LOOK_UPS, _widen, spares_fallbacks=True),
        # Not its builtin: this function computes the offsets in the dtype of the ids, where they fail or wrap around.
        *on_refusal(torch.nn.functional, "embedding_bag", _widen_bags, spares_fallbacks=True),
        *on_refusal(torch, {"_C._nn.pad": "input pad mode value"}, _widen_labels, spares_fallbacks=True),
    ]


def _widen(call: Call, names: tuple[str, ...] = _IDS) -> Plan | None:
    if "one_hot" in call.function.__name__ and not call.args:
        names = ("input",)
    given = {name: ids.dtype for name in names if casting.is_plain(ids := call.get(name))}
    narrow = {name: dtype for name, dtype in given.items() if dtype in casting.IDS and dtype is not torch.int64}
    repairs = [Repair("ids", dtype, torch.int64) for dtype in dict.fromkeys(narrow.values())]
    return Plan(repairs, mend=dict.fromkeys(narrow, torch.Tensor.long)) if narrow else None


def _widen_bags(call: Call) -> Plan | None:
    return _widen(call, ("input", "offsets"))


def _widen_labels(call: Call) -> Plan | None:
    """A language model pads its labels with -100, which an unsigned dtype cannot hold."""
    labels = call.get("input")
    if not casting.is_plain(labels) or labels.dtype.is_signed or call.get("value") != _IGNORED_LABEL:
        return None
    plan = _widen(call, ("input",))
    # Not as `mend`, which would be used again for another value.
    return plan and Plan(plan.repairs, call=call.replace(input=labels.long()))
