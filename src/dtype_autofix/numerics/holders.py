"""Finds what holds on to weights as they are, and would go on with the old ones once they had been retyped."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from dtype_autofix.core.tensors import base_of
from dtype_autofix.intercept.calls import Decline


def storage_of(tensor: Tensor) -> tuple[torch.device, int] | None:
    try:
        address = tensor.untyped_storage().data_ptr()
    except RuntimeError:  # Sparse tensors, and those inside vmap, have none.
        return None
    return (tensor.device, address) if address else None


def require_none(weights: list[Tensor], tensors: list[Tensor], objects: list[Any], rebuilt: list[Tensor]) -> None:
    """`tensors` and `objects` are all that are alive. DDP's hooks and buckets, for `rebuilt`, are made anew."""
    # On a GPU, is_shared() is true of every tensor.
    if any(weight.is_cpu and weight.is_shared() for weight in weights):
        raise Decline("the weights are in memory that other processes share. Make them float32 before sharing them.")
    if any(weight.is_cuda for weight in weights) and any(
        issubclass(type(each), torch.cuda.CUDAGraph) for each in objects
    ):
        # A graph does not tell which memory it reads. Those of mode="reduce-overhead" are no exception.
        raise Decline("a CUDA graph may replay the weights' old addresses. Make them float32 before capturing it.")
    under_ddp = set(map(id, rebuilt))
    others = [weight for weight in weights if id(weight) not in under_ddp]
    if _have_gradients_in_a_buffer(others, tensors):
        raise Decline("the gradients are views of a flat buffer. Make the weights, and that buffer, float32 first.")
    if any(_has_hooks_on_its_accumulator(weight) for weight in others if weight.requires_grad):
        raise Decline("hooks on the gradient accumulators would be lost. Make the weights float32 before adding them.")


def _have_gradients_in_a_buffer(weights: list[Tensor], tensors: list[Tensor]) -> bool:
    """Autograd too may cut several gradients from one tensor, as cuDNN's LSTM does, but then nobody keeps that."""
    gradients = [weight.grad for weight in weights if weight.grad is not None]
    sizes = {storage_of(gradient): gradient.numel() for gradient in gradients}
    own = set(map(id, gradients))
    if any(base_of(gradient).numel() > gradient.numel() for gradient in gradients):
        return True
    return any(each.numel() > sizes.get(storage_of(each), each.numel()) for each in tensors if id(each) not in own)


def _has_hooks_on_its_accumulator(weight: Tensor) -> bool:
    """Hand-written data parallelism reduces there. A node's hooks can be seen only through the handle of a new one."""
    with torch.enable_grad():
        accumulator = weight.expand_as(weight).grad_fn.next_functions[0][0]
    for register in accumulator.register_hook, accumulator.register_prehook:
        with register(lambda *_: None) as handle:
            if len(handle.hooks_dict_ref()) > 1:
                return True
    return False
