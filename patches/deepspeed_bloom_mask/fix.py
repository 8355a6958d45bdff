"""Hands DeepSpeed's BLOOM attention its mask the way round that the installed release reads it."""

from __future__ import annotations

import inspect
from types import ModuleType
from typing import Any

import torch

from dtype_autofix import notices
from dtype_autofix.tensors import casting
from dtype_autofix.tensors.calls import Call
from dtype_autofix.wrapping import Change, Function, Wrap

from . import PATCH


def changes(module: ModuleType) -> list[Change]:
    return [Wrap(module, "BloomSelfAttention.compute_attention", _wrap)]


def _wrap(original: Function) -> Function:
    names = tuple(inspect.signature(original).parameters)
    if not {"qkv_out", "input_mask"} <= set(names):
        raise TypeError(f"compute_attention takes {names}, and not qkv_out and input_mask")

    def compute_attention(*args: Any, **kwargs: Any) -> Any:
        call = Call(names, args, kwargs)
        mask = call.get("input_mask")
        if casting.is_plain(mask):
            # Releases without the option always invert.
            inverts = getattr(args[0].config, "invert_mask", True)
            if inverts and mask.dim() == 4 and mask.dtype is torch.bool:
                notices.repairing(PATCH.id, "BLOOM's inverted mask", "bool (True hides)", "int64 (1 attends)")
                call.set("input_mask", (~mask).long())
            elif not inverts and mask.dim() == 2:
                notices.repairing(PATCH.id, "BLOOM's inverted mask", "2-D (1 attends)", "4-D bool (True hides)")
                call.set("input_mask", _hidden_or_future(mask, call.get("qkv_out")))
        return call.run(original)

    return compute_attention


def _hidden_or_future(keep: torch.Tensor, qkv: Any) -> torch.Tensor:
    """The releases that do not invert also leave the causal part to the mask."""
    queries = (qkv[0] if isinstance(qkv, (list, tuple)) else qkv).size(1)
    keys = keep.size(1)
    future = torch.ones(queries, keys, dtype=torch.bool, device=keep.device).triu(keys - queries + 1)
    return (keep == 0)[:, None, None, :] | future
