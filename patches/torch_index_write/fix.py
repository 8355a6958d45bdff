"""Casts the source of an indexed write to the destination's dtype, as a write to a slice does."""

from __future__ import annotations

from types import ModuleType

import torch

from dtype_autofix.authoring import Call, Change, Decline, Plan, casting, on_refusal, spellings

# The destination comes first and the source last.
_WRITES = {
    "index_put": "input indices values",
    "__setitem__": "input indices values",
    "put": "input index source",
    "index_reduce": "input dim index source",
    "masked_scatter": "input mask source",
    "index_add": "input dim index source",
    "index_copy": "input dim index source",
    "scatter": "input dim index src",
    "scatter_add": "input dim index src",
    "scatter_reduce": "input dim index src",
}


def changes(module: ModuleType) -> list[Change]:
    table = {path: names for name, names in _WRITES.items() for path in spellings(torch, name)}
    return [on_refusal(torch, table, _cast_source, skip_if_caught=True)]


def _cast_source(call: Call) -> Plan | None:
    destination, source = call.get("input"), call.get(call.names[-1])
    if not casting.is_plain(destination) or not casting.is_float(source) or source.dtype is destination.dtype:
        return None
    if destination.dtype in (*casting.INTEGERS, torch.bool):
        raise Decline("an integer tensor would drop the fractions that are written into it.")
    if destination.dtype not in casting.FLOATS:
        return None
    repair = casting.repair_of("the source of an indexed write", source.dtype, destination.dtype)
    return Plan([repair], replayed_casts={call.names[-1]: casting.to(destination.dtype)})
