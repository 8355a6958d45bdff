"""Clears autocast's cache when a weight that an optimizer has changed is about to be served from it.

The cache is not cleared at the step itself, since a block that ends before the weights are used again has no fault.
"""

from __future__ import annotations

import functools
from types import ModuleType
from typing import Any

import torch

from dtype_autofix.authoring import (
    Call,
    Change,
    Plan,
    Repair,
    autocast,
    before,
    optimizers,
    reserve,
    shards,
    spellings,
    tensors_in,
)

from . import PATCH, cache

# The operators that autocast lowers, and that are given weights.
_OPERATORS = """
    nn.functional.linear conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d convolution conv_tbc
    matmul __matmul__ linalg.matmul mm bmm mv addmm addmv addbmm baddbmm einsum linalg.multi_dot linalg.vecdot prelu
    lstm gru rnn_tanh rnn_relu lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell nn.functional.scaled_dot_product_attention
"""
_CLEARING = {"clear_autocast_cache": ""}
_REPAIR = Repair("autocast's casts of the weights, which were made before the optimizer's step", "stale", "fresh")
_stepped: set[int] = set()
"""The ids of the weights that have been stepped since the cache was last cleared."""
_has_stepped_shards = False
"""fully_shard steps a shard, and computes with another parameter that it gathers. So any parameter may be stale."""
_fresh: set[int] = set()
"""The ids of the weights that have been found to have no stale cast since the last step."""
_was_cleared_without_gradients = False
"""Older releases then refill the cache with casts that have no graph, so it has to be cleared once more."""


def changes(module: ModuleType) -> list[Change]:
    return [
        optimizers.before_update(_remember_weights, when=cache.may_outlive_a_step),
        reserve(torch, spellings(torch, _OPERATORS) | _CLEARING),
    ]


def _remember_weights(call: Call) -> None:
    global _has_stepped_shards
    _watch_operators()
    weights = [weight for group in call.get("optimizer").param_groups for weight in group["params"]]
    _stepped.update(map(id, weights))
    _fresh.clear()
    _has_stepped_shards = _has_stepped_shards or any(map(shards.is_sharded, weights))


@functools.cache
def _watch_operators() -> None:
    """A program that never steps inside autocast does not pay for these rules."""
    before(torch, spellings(torch, _OPERATORS), _clear_if_stale, when=_may_be_stale).apply(PATCH.id)
    before(torch, _CLEARING, lambda call: _forget()).apply(PATCH.id)


def _forget() -> None:
    global _has_stepped_shards, _was_cleared_without_gradients
    _stepped.clear()
    _has_stepped_shards = _was_cleared_without_gradients = False


def _clear() -> None:
    global _was_cleared_without_gradients
    torch.clear_autocast_cache()
    _was_cleared_without_gradients = not torch.is_grad_enabled()


def _may_be_stale(*args: Any, **kwargs: Any) -> bool:
    if _was_cleared_without_gradients and torch.is_grad_enabled():
        return True
    return bool(_stepped) and any(map(_is_suspect, tensors_in([*args, *kwargs.values()])))


def _is_suspect(tensor: torch.Tensor) -> bool:
    has_changed = id(tensor) in _stepped or (_has_stepped_shards and isinstance(tensor, torch.nn.Parameter))
    return has_changed and id(tensor) not in _fresh


def _clear_if_stale(call: Call) -> Plan | None:
    if call.tracer == "graph" or not torch.is_autocast_cache_enabled():
        return None
    if _was_cleared_without_gradients and torch.is_grad_enabled():
        return Plan(commit=_clear)
    for weight in tensors_in([*call.args, *call.kwargs.values()]):
        if _is_suspect(weight) and weight.requires_grad and autocast.dtype_on(weight.device.type):
            if cache.holds_a_stale_cast_of(weight):
                return Plan([_REPAIR], commit=_clear)
            if not torch.is_inference_mode_enabled():  # Like a frozen weight, that may have bypassed a stale cast.
                _fresh.add(id(weight))
    return None
