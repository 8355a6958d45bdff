"""Turns an optimizer's half-precision parameters into float32 ones, with all that depends on their dtype."""

from __future__ import annotations

import gc
import weakref
from collections.abc import Collection
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from dtype_autofix.core.events import Repair
from dtype_autofix.intercept.calls import Call, Decline, Plan
from dtype_autofix.intercept.rules import AddRule, after

_loaded_state: weakref.WeakKeyDictionary[Any, dict[nn.Parameter, dict[str, Any]]] = weakref.WeakKeyDictionary()


def trainable(optimizer: Any, dtypes: Collection[torch.dtype]) -> list[nn.Parameter]:
    groups = optimizer.param_groups
    return [weight for group in groups for weight in group["params"] if weight.dtype in dtypes and weight.requires_grad]


def _check_that_they_can_be_retyped(optimizer: Any, weights: list[nn.Parameter]) -> None:
    flattened = ("_fsdp_flattened", "_is_flat_param", "ds_id", "_hp_mapping", "main_grad")
    if getattr(optimizer, "parameters_as_bucket_view", False) or any(
        type(weight) not in (nn.Parameter, torch.Tensor) or any(hasattr(weight, mark) for mark in flattened)
        for weight in weights
    ):
        raise Decline("the weights are sharded, flattened or quantized. Make them float32 before they are wrapped.")
    if hasattr(optimizer, "_allreduce_grad_async"):
        raise Decline("Horovod is bound to the weights as they are. Make them float32 before wrapping the optimizer.")


def plan(optimizer: Any, weights: list[nn.Parameter]) -> Plan:
    _check_that_they_can_be_retyped(optimizer, weights)
    added = sum(weight.numel() for weight in weights) * 2
    cost = f"{len(weights)} tensors take {_size(added)} more memory, as do their gradients and each optimizer moment"
    repair = Repair("the trainable weights", weights[0].dtype, torch.float32, detail=cost)
    return Plan([repair], commit=lambda: _upcast(optimizer, weights))


def _upcast(optimizer: Any, weights: list[nn.Parameter]) -> None:
    unrounded = _loaded_state.pop(optimizer, {})
    for weight in weights:
        gradient, weight.grad = weight.grad, None
        weight.data = weight.data.float()
        weight.grad = None if gradient is None else gradient.float()
        state = optimizer.state.get(weight, {})
        for name, value in state.items():
            if isinstance(value, torch.Tensor) and value.is_floating_point() and value.element_size() == 2:
                state[name] = _unrounded(value, unrounded.get(weight, {}).get(name))
    _update_owners(set(weights))


def _size(count: int) -> str:
    return f"{count / 2**20:,.1f} MiB" if count >= 2**20 else f"{count / 2**10:.1f} KiB"


def _unrounded(value: torch.Tensor, loaded: torch.Tensor | None) -> torch.Tensor:
    if loaded is not None and torch.equal(loaded.to(value), value):
        return loaded.to(value.device, copy=True)
    return value.float()


def _update_owners(weights: set[nn.Parameter]) -> None:
    # An optimizer has no link to its model. Frozen objects are hidden from the search.
    gc.unfreeze()
    for module in [item for item in gc.get_objects() if issubclass(type(item), nn.Module)]:
        if isinstance(module, nn.modules.batchnorm._NormBase) and module._parameters.get("weight") in weights:
            module.float()  # Its running statistics must match its weights.
        elif isinstance(module, DistributedDataParallel) and not weights.isdisjoint(module.parameters()):
            _rebuild_reducer(module)


def _rebuild_reducer(model: DistributedDataParallel) -> None:
    """A retyped weight has lost DDP's hook, so from now on each rank would silently train on its own gradients."""
    parameters, sparse = model._build_params_for_reducer()
    model._ddp_init_helper(parameters, sparse, model._build_debug_param_to_name_mapping(parameters), model.static_graph)
    model._has_rebuilt_buckets = False
    if model.static_graph:
        model.static_graph = False
        model._set_static_graph()
    for hook, state in getattr(model, "_comm_hooks", ()):
        torch.distributed._register_comm_hook(model.reducer, state, hook)


def keep_loaded_state() -> list[AddRule]:
    """When a repaired run resumes, torch casts its float32 moments to the still-float16 weights, where they vanish."""
    return after(torch.optim.Optimizer, "load_state_dict", _keep_moments)


def _keep_moments(call: Call) -> None:
    optimizer, saved = call.get("self"), call.get("state_dict")
    weights = (weight for group in optimizer.param_groups for weight in group["params"])
    numbers = (number for group in saved.get("param_groups", ()) for number in group["params"])
    _loaded_state[optimizer] = {
        weight: _float32_moments(saved["state"].get(number, {}), weight)
        for weight, number in zip(weights, numbers)
        if weight.dtype is torch.float16
    }


def _float32_moments(state: dict[str, Any], weight: nn.Parameter) -> dict[str, Any]:
    return {
        name: value.cpu()
        for name, value in state.items()
        if isinstance(value, torch.Tensor) and value.dtype is torch.float32 and value.shape == weight.shape
    }
