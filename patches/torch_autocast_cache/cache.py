"""Looks into autocast's cache, which torch has no function for."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from dtype_autofix.authoring import casting, shards, values


def may_outlive_a_step(optimizer: Any) -> bool:
    """The cache lasts until the outermost block ends, even if that block has enabled=False."""
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting() > 0 or torch._C._is_any_autocast_enabled()


class _Stopped(Exception):
    pass


class _FirstOperand(TorchDispatchMode):
    """Stops the first operator that gets past autocast, before it has run."""

    operand: Any = None

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> None:
        self.operand = args[0]
        raise _Stopped


def holds_a_stale_cast_of(weight: Tensor) -> bool:
    """A product begins by casting its operand, unless the cache has a cast, which the product then gets instead."""
    if not casting.is_castable(weight) or weight.dtype is not torch.float32:
        return False
    mode = _FirstOperand()
    try:
        # With gradients on, the product would save its operands, and a checkpoint would count them.
        with torch._C.DisableTorchFunction(), torch.no_grad(), mode:
            torch.ops.aten.mm.default(weight, weight)
    except _Stopped:
        pass
    cached, weight = shards.local(mode.operand), shards.local(weight)
    with torch.no_grad(), values.unobserved():
        return cached.dtype is not weight.dtype and not torch.equal(cached, weight.to(cached.dtype))
