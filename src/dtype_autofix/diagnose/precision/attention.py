"""Fused attention, written out. A GPU's fastest kernels take no float32, so they cannot be run on shadows."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor


def forward(arguments: dict[str, Any]) -> tuple[Tensor]:
    """The arguments are those of any `_scaled_dot_product_*` operator, by name."""
    query, key, value = _operands(arguments)
    return (_weights(query, key, arguments) @ value,)


def backward(arguments: dict[str, Any]) -> tuple[Tensor, Tensor, Tensor]:
    query, key, value = _operands(arguments)
    weights, gradient = _weights(query, key, arguments), next(iter(arguments.values()))
    of_weights = gradient @ value.mT
    of_scores = weights * (of_weights - (of_weights * weights).sum(-1, keepdim=True)) * _scale(query, arguments)

    def over_groups(tensor: Tensor) -> Tensor:
        return tensor.unflatten(1, (arguments["key"].size(1), -1)).sum(2)

    return of_scores @ key, over_groups(of_scores.mT @ query), over_groups(weights.mT @ gradient)


def _operands(arguments: dict[str, Any]) -> tuple[Tensor, Tensor, Tensor]:
    """Several heads of queries may share one of keys and values."""
    query, key, value = arguments["query"], arguments["key"], arguments["value"]
    group = query.size(1) // key.size(1)
    return query, key.repeat_interleave(group, 1), value.repeat_interleave(group, 1)


def _scale(query: Tensor, arguments: dict[str, Any]) -> float:
    return query.size(-1) ** -0.5 if arguments.get("scale") is None else arguments["scale"]


def _weights(query: Tensor, key: Tensor, arguments: dict[str, Any]) -> Tensor:
    scores = query @ key.mT * _scale(query, arguments)
    if (mask := arguments.get("attn_bias", arguments.get("attn_mask"))) is not None:
        scores += mask
    if arguments.get("is_causal"):
        scores.masked_fill_(torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).triu(1), -math.inf)
    return scores.softmax(-1).nan_to_num()  # A row that is all masked gives zeros.
