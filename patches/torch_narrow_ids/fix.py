"""Widens ids that are stored in a narrow or unsigned integer dtype to int64, which is exact."""

from __future__ import annotations

from types import ModuleType

import torch

from dtype_autofix.authoring import Call, Change, Plan, Repair, casting, on_refusal, risks, spellings, tensors_in

from . import generation

_IDS = ("indices", "index", "offsets")
_IGNORED_LABEL = -100
_INDEXERS = "gather index_select scatter scatter_add scatter_reduce index_add index_copy index_fill"
_JOINS = dict.fromkeys(["cat", "concat", "concatenate", "stack", "hstack", "vstack"], "tensors")


def changes(module: ModuleType) -> list[Change]:
    if module is not torch:
        return generation.changes(module)
    look_ups = {
        "embedding_renorm_": "weight indices",
        "nn.functional.one_hot": "indices num_classes",
        **spellings(torch, _INDEXERS, "input dim index"),
        **spellings(torch, "take_along_dim", "input indices dim"),
    }
    return [
        on_refusal(torch, {"embedding": "weight indices"}, _widen, will_refuse=_shards_refuse),
        on_refusal(torch, look_ups, _widen),
        # Not its builtin: this function computes the offsets in the dtype of the ids, where they fail or wrap around.
        on_refusal(torch.nn.functional, "embedding_bag", _widen_bags),
        on_refusal(torch, {"_C._nn.pad": "input pad mode value"}, _widen_labels),
        on_refusal(torch, _JOINS if generation.UNPROMOTED else {}, _widen_parts),
    ]


def _widen(call: Call, names: tuple[str, ...] = _IDS) -> Plan | None:
    if "one_hot" in call.function.__name__ and not call.args:
        names = ("input",)
    given = {name: ids.dtype for name in names if casting.is_castable(ids := call.get(name))}
    narrow = {name: dtype for name, dtype in given.items() if dtype in casting.IDS and dtype is not torch.int64}
    choices, ids = _number_of_choices(call), [dtype for name, dtype in narrow.items() if name != "offsets"]
    repairs = [
        Repair("ids", dtype, torch.int64).at_the_risk(risks.of_ids(dtype, choices) if dtype in ids else "")
        for dtype in dict.fromkeys(narrow.values())
    ]
    return Plan(repairs, replayed_casts=dict.fromkeys(narrow, torch.Tensor.long)) if narrow else None


def _shards_refuse(call: Call) -> bool:
    return call.tracer == "shards" and call.get("indices").dtype not in (torch.int32, torch.int64)


def _number_of_choices(call: Call) -> object:
    if casting.is_castable(table := call.get("weight")):
        return table.size(0)
    table, dim = call.get("input"), call.get("dim")
    has_the_dim = casting.is_castable(table) and type(dim) is int and -table.dim() <= dim < table.dim()
    return table.size(dim) if has_the_dim else call.get("num_classes")


def _widen_bags(call: Call) -> Plan | None:
    return _widen(call, ("input", "offsets"))


def _widen_labels(call: Call) -> Plan | None:
    """A language model pads its labels with -100, which an unsigned dtype cannot hold."""
    labels = call.get("input")
    if not casting.is_castable(labels) or labels.dtype.is_signed or call.get("value") != _IGNORED_LABEL:
        return None
    return _widen(call, ("input",))


def _widen_parts(call: Call) -> Plan | None:
    parts = list(tensors_in(call.get("tensors")))
    dtypes = {part.dtype for part in parts}
    if torch.int64 not in dtypes or not dtypes <= set(casting.IDS) or not all(map(casting.is_castable, parts)):
        return None
    repairs = [Repair("ids", dtype, torch.int64) for dtype in generation.UNPROMOTED if dtype in dtypes]
    return (
        Plan(repairs, replayed_casts={"tensors": lambda tensors: [each.long() for each in tensors]})
        if repairs
        else None
    )
