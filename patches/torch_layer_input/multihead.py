"""MultiheadAttention and the Transformer layers: their float masks, and their fused path for inference."""

from __future__ import annotations

import functools
import math

import torch
from torch import Tensor

from dtype_autofix.authoring import Call, Change, Plan, attention, casting, layers, narrowing, on_refusal


def changes() -> list[Change]:
    return [
        on_refusal(torch, {"baddbmm": "mask query"}, _cast_mask),
        on_refusal(torch, {"_transformer_encoder_layer_fwd": "src embed_dim num_heads qkv_weight"}, _cast_source),
    ]


def _cast_mask(call: Call) -> Plan | None:
    mask, query = call.get("mask"), call.get("query")
    if not (layers.adds_an_attention_mask(call) and casting.is_float(mask) and casting.is_float(query)):
        return None
    if mask.dtype is query.dtype:
        return None
    repair = casting.repair_of_layer("attention mask", mask.dtype, query.dtype)
    repair = repair._replace(cast=attention.saturating_template)
    return Plan([repair], replayed_casts={"mask": functools.partial(_saturated, query.dtype)})


def _saturated(dtype: torch.dtype, mask: Tensor) -> Tensor:
    """-1e9 would become -inf in float16, and make NaN of a row that is all padding."""
    mask = attention.require_additive(mask)
    if casting.waits_for_the_device(mask.dtype, dtype):
        mask = mask.clamp(min=torch.finfo(dtype).min).masked_fill(mask.isneginf(), -math.inf)
    return casting.to(dtype)(mask)


def _cast_source(call: Call) -> Plan | None:
    source, weight = call.get("src"), call.get("qkv_weight")
    # TransformerEncoder packs a padded batch into a nested tensor.
    values = source.values() if type(source) is Tensor and source.is_nested else source
    if not (casting.is_float(values) and casting.is_float(weight)) or source.dtype is weight.dtype:
        return None
    cast = narrowing.to(weight.dtype, call)(values)
    repair = casting.repair_of_layer("input", source.dtype, weight.dtype)
    return Plan([repair], call=call.replace(src=cast if values is source else source.to(weight.dtype)))
