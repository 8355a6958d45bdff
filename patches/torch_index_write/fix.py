"""Casts the source of an indexed write to the destination's dtype, as a write to a slice does."""

from __future__ import annotations

from types import ModuleType
from typing import Any

import torch

from dtype_autofix.authoring import (
    Call,
    Change,
    Decline,
    Function,
    Plan,
    Repair,
    casting,
    narrowing,
    on_refusal,
    spellings,
    totals,
)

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
        raise Decline(
            "an integer tensor would drop the fractions that are written into it.",
            "create the destination as a float tensor, or round the source the way that you mean.",
        )
    if destination.dtype not in casting.FLOATS:
        return None
    repair = casting.repair_of("the source of an indexed write", source.dtype, destination.dtype)
    return _plan(repair, call, narrowing.to(destination.dtype, call), is_too_narrow=repair.lossy)


def _widen_integers(call: Call, source: torch.dtype, destination: torch.dtype) -> Plan | None:
    if source not in (torch.bool, *casting.IDS) or destination not in casting.IDS:
        return None
    if source is not torch.bool:
        given, held = torch.iinfo(source), torch.iinfo(destination)
        if given.min < held.min or given.max > held.max:
            raise Decline(
                "the destination cannot hold every integer that the source can, and the others would wrap.",
                f"create the destination in {source}.",
            )
    repair = Repair("the source of an indexed write", source, destination)
    return _plan(repair, call, lambda tensor: tensor.to(destination), is_too_narrow=destination is not torch.int64)


def _plan(repair: Repair, call: Call, cast: Function, is_too_narrow: bool) -> Plan:
    """`is_too_narrow` is about the destination as a total. A plain write only has to hold each value."""
    repair, casts = repair._replace(is_of_a_write=True), {call.names[-1]: cast}
    if is_too_narrow and _adds(call):
        return totals.plan(repair, call, casts, _free_dims(call))
    return Plan([repair], replayed_casts=casts)


def _free_dims(call: Call) -> dict[int, list[Any]]:
    """The destination's dimensions that the index does not choose along, with the operands that have them too."""
    count, source = call.get("input").dim(), call.names[-1]
    if "indices" in call.names:
        is_a_mask = [each is not None and each.dtype in (torch.bool, torch.uint8) for each in call.get("indices")]
        indexed = sum(each.dim() if masks else 1 for each, masks in zip(call.get("indices"), is_a_mask))
        return {dim: [source] for dim in range(indexed - count, 0)}
    if type(call.get("dim")) is not int or not count:
        return {}
    sliced = [source, "index"] if "scatter" in call.function.__name__ else [source]
    return {dim: sliced for dim in range(-count, 0) if (dim - call.get("dim")) % count}


def _adds(call: Call) -> bool:
    """The option that says so, `accumulate` or `reduce`, comes after the source."""
    options = [*call.args[len(call.names) :][:1], call.kwargs.get("accumulate"), call.kwargs.get("reduce")]
    return "_add" in call.function.__name__ or any(option in (True, "sum", "add", "mean") for option in options)
