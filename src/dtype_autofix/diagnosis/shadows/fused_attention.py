"""Fused attention, written out. CUDA's fastest kernels take no float32, so they cannot be run on shadows."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor


def written_out(operator: str, arguments: dict[str, Any]) -> list[Tensor]:
    """The result of a `_scaled_dot_product_*` operator or, for its backward, the gradients of its three operands."""
    query, key_heads = arguments["query"], arguments["key"].size(1)
    # Several heads of queries may share one of keys and values.
    key, value = (arguments[name].repeat_interleave(query.size(1) // key_heads, 1) for name in ("key", "value"))
    scale = query.size(-1) ** -0.5 if arguments.get("scale") is None else arguments["scale"]
    weights = _weights(operator, query @ key.mT * scale, arguments)
    if "backward" not in operator:
        return [weights @ value]
    gradient = next(iter(arguments.values()))
    of_weights = gradient @ value.mT
    of_scores = weights * (of_weights - (of_weights * weights).sum(-1, keepdim=True)) * scale
    shared = of_scores.mT @ query, weights.mT @ gradient
    return [of_scores @ key, *(each.unflatten(1, (key_heads, -1)).sum(2) for each in shared)]


def _weights(operator: str, scores: Tensor, arguments: dict[str, Any]) -> Tensor:
    if (bias := arguments.get("attn_bias")) is not None:
        scores += bias
    if arguments.get("is_causal"):
        queries, keys = scores.shape[-2:]
        offset = keys - queries if "flash" in operator else 0  # It lines the last query up with the last key.
        scores.masked_fill_(scores.new_ones((queries, keys), dtype=torch.bool).triu(1 + offset), -math.inf)
    return scores.softmax(-1).nan_to_num()  # A row that is all masked gives zeros.
