"""Widens ids that are stored in a narrow or unsigned integer dtype to int64, which is exact."""

from __future__ import annotations

import functools
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from dtype_autofix.authoring import Call, Change, Plan, Repair, casting, ids, on_refusal, spellings, tensors_in, values

from . import generation

_IDS = ("indices", "index", "offsets")
_IGNORED_LABEL = -100
_INDEXERS = "gather index_select scatter scatter_add scatter_reduce index_add index_copy index_fill"
_JOINS = dict.fromkeys(["cat", "concat", "concatenate", "stack", "hstack", "vstack"], "tensors")
_BYTE_MASK = (
    "the bytes are all 0 or 1, with one for each position, so they may be a mask and not ids.",
    "pass mask.nonzero()[:, 0] for the positions that a mask marks, or index.long() for ids.",
)
_BEYOND_THE_PROMPT = "the other ids are beyond what these can hold, so high ones among these may have wrapped around."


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
    given = {name: value.dtype for name in names if casting.is_castable(value := call.get(name))}
    narrow = {name: dtype for name, dtype in given.items() if dtype in casting.IDS and dtype is not torch.int64}
    casts: dict[str, Any] = dict.fromkeys(narrow, Tensor.long)
    for name, dtype in narrow.items():
        choices = _number_of_choices(call, name)
        if dtype is torch.uint8 and "dim" in call.names and _has_one_for_each(call, call.get(name), choices):
            casts[name] = functools.partial(_widen_unless_a_mask, choices)
        else:
            ids.require_room(dtype, choices)
    repairs = [Repair("ids", dtype, torch.int64) for dtype in dict.fromkeys(narrow.values())]
    return Plan(repairs, replayed_casts=casts) if narrow else None


def _has_one_for_each(call: Call, index: Tensor, choices: Any) -> bool:
    has_the_dim = index.dim() > 1 and index.dim() == call.get("input").dim() and call.get("dim") is not None
    return bool(choices == (index.size(call.get("dim")) if has_the_dim else index.numel()))


def _widen_unless_a_mask(choices: Any, index: Tensor) -> Tensor:
    index = values.require((values.readable(index) > 1).any(), index, *_BYTE_MASK)
    ids.require_room(index.dtype, choices)
    return index.long()


def _shards_refuse(call: Call) -> bool:
    return call.tracer == "shards" and call.get("indices").dtype not in (torch.int32, torch.int64)


def _number_of_choices(call: Call, name: str) -> Any:
    """The rows, classes or positions that the argument of this name picks from, or None."""
    table, dim = call.get("input"), call.get("dim")
    if name == "offsets":
        return table.numel() if table.dim() == 1 else None
    if casting.is_castable(call.get("weight")):
        return call.get("weight").size(0)
    if "dim" not in call.names or not casting.is_castable(table):
        return call.get("num_classes")
    if dim is None:
        return table.numel()
    return table.size(dim) if type(dim) is int and -table.dim() <= dim < table.dim() else None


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
    return Plan(repairs, replayed_casts={"tensors": _widen_each}) if repairs else None


def _widen_each(parts: list[Tensor]) -> list[Tensor]:
    """Once they are joined, no table can tell that some of the ids were stored too narrowly."""
    highest = min(torch.iinfo(part.dtype).max for part in parts if part.dtype in generation.UNPROMOTED)
    widened = [part.long() for part in parts]
    fit = torch.stack([(values.readable(part) <= highest).all() for part in widened]).all()
    return [values.require(fit, widened[0], _BEYOND_THE_PROMPT, ids.STORE_THEM_WIDER), *widened[1:]]
