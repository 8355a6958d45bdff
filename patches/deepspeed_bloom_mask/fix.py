"""Hands DeepSpeed's BLOOM attention its mask the way round that the installed release reads it."""

from __future__ import annotations

import inspect
from types import ModuleType
from typing import Any

import torch

from dtype_autofix.authoring import Call, Change, Plan, Repair, before, casting, has_release


def changes(module: ModuleType) -> list[Change]:
    names = tuple(inspect.signature(module.BloomSelfAttention.compute_attention).parameters)
    if not {"qkv_out", "input_mask"} <= set(names):
        raise TypeError(f"compute_attention takes {names}, and not qkv_out and input_mask")
    return [before(module, "BloomSelfAttention.compute_attention", _turn_mask_round)]


def _turn_mask_round(call: Call) -> Plan | None:
    mask = call.get("input_mask")
    if not casting.is_plain(mask):
        return None
    # Releases without the option always invert.
    inverts = getattr(call.args[0].config, "invert_mask", True)
    if inverts and mask.dim() == 4 and mask.dtype is torch.bool:
        repair = Repair("BLOOM's inverted mask", "bool (True hides)", "int64 (1 attends)")
        averted = (RuntimeError,) if has_release("deepspeed", ">=0.8.2,<0.11") else ()  # The others raise nothing.
        return Plan([repair], call=call.replace(input_mask=(~mask).long()), averts=averted)
    if not inverts and mask.dim() == 2:
        repair = Repair("BLOOM's inverted mask", "2-D (1 attends)", "4-D bool (True hides)")
        return Plan([repair], call=call.replace(input_mask=_hidden_or_future(mask, call.get("qkv_out"))))
    return None


def _hidden_or_future(keep: torch.Tensor, qkv: Any) -> torch.Tensor:
    """The releases that do not invert also leave the causal part to the mask."""
    queries = (qkv[0] if isinstance(qkv, (list, tuple)) else qkv).size(1)
    keys = keep.size(1)
    future = torch.ones(queries, keys, dtype=torch.bool, device=keep.device).triu(keys - queries + 1)
    return (keep == 0)[:, None, None, :] | future
