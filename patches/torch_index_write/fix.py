"""Casts the source of an indexed write to the destination's dtype, as a write to a slice does."""

from __future__ import annotations

from types import ModuleType

import torch

from dtype_autofix.authoring import Call, Change, Decline, Plan, Repair, casting, on_refusal, risks, signals, spellings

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
    return [on_refusal(torch, table, _cast_source, will_refuse=_shards_refuse)]


def _shards_refuse(call: Call) -> bool:
    """`x[index] = source` may be a write to a slice, which casts."""
    return call.tracer == "shards" and call.function.__name__ != "__setitem__"


def _cast_source(call: Call) -> Plan | None:
    destination, source = call.get("input"), call.get(call.names[-1])
    if not casting.is_castable(destination) or not casting.is_castable(source) or source.dtype is destination.dtype:
        return None
    if source.dtype not in casting.FLOATS:
        return _widen_integers(call, source.dtype, destination.dtype)
    if destination.dtype in (*casting.INTEGERS, torch.bool):
        raise Decline("an integer tensor would drop the fractions that are written into it.")
    if destination.dtype not in casting.FLOATS:
        return None
    repair = casting.repair_of("the source of an indexed write", source.dtype, destination.dtype)
    signals.require_kept(call, call.names[-1:], destination.dtype)
    risk = risks.of_a_total(destination.dtype) if _adds(call) else ""
    return Plan([repair.at_the_risk(risk)], replayed_casts={call.names[-1]: casting.to(destination.dtype)})


def _widen_integers(call: Call, source: torch.dtype, destination: torch.dtype) -> Plan | None:
    if source not in (torch.bool, *casting.IDS) or destination not in casting.IDS:
        return None
    if source is not torch.bool:
        given, held = torch.iinfo(source), torch.iinfo(destination)
        if given.min < held.min or given.max > held.max:
            raise Decline("the destination cannot hold every integer that the source can, and the others would wrap.")
    risk = risks.of_a_total(destination) if _adds(call) else ""
    repair = Repair("the source of an indexed write", source, destination).at_the_risk(risk)
    return Plan([repair], replayed_casts={call.names[-1]: lambda tensor: tensor.to(destination)})


def _adds(call: Call) -> bool:
    """The option that says so, `accumulate` or `reduce`, comes after the source."""
    options = [*call.args[len(call.names) :][:1], call.kwargs.get("accumulate"), call.kwargs.get("reduce")]
    return "_add" in call.function.__name__ or any(option in (True, "sum", "add", "mean") for option in options)
