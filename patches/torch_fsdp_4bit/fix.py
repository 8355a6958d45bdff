"""Lets FSDP1 flatten 4-bit weights, by viewing their bytes as floats and keeping every cast away from them."""

from __future__ import annotations

import dataclasses
import inspect
import sys
import weakref
from types import ModuleType
from typing import Any

import torch
from torch import nn

from dtype_autofix import notices
from dtype_autofix.wrapping import Change, Function, Wrap

from . import PATCH, layout

# The storage dtype of each flat parameter that holds packed bytes, by its handle.
_storage: weakref.WeakKeyDictionary[Any, torch.dtype] = weakref.WeakKeyDictionary()


def changes(module: ModuleType) -> list[Change]:
    handle = sys.modules["torch.distributed.fsdp._init_utils"].FlatParamHandle
    return [
        Wrap(module, "_init_param_handle_from_module", _wrap_flattening),
        Wrap(handle, "init_flat_param_attributes", _wrap_first_forward),
    ]


def _wrap_flattening(original: Function) -> Function:
    names = list(inspect.signature(original).parameters)
    if names[2:] != ["device_id", "param_init_fn", "sync_module_states"]:
        raise TypeError(f"_init_param_handle_from_module takes {names}")

    def flatten(state: Any, module: nn.Module, device_id: Any, param_init_fn: Any, sync_module_states: bool) -> Any:
        arguments = {"device_id": device_id, "param_init_fn": param_init_fn, "sync_module_states": sync_module_states}
        unit = _unit(state, module) if "bitsandbytes" in sys.modules else None
        if unit is None or not unit.is_quantized:
            return original(state, module, **arguments)
        if unit.has_fault:
            try:
                plan = layout.plan(unit)
            except layout.NoSafeLayoutError as reason:
                if unit.flattens:
                    notices.warning_of(PATCH.id, f"casts will corrupt the packed 4-bit weights, and {reason}")
                with notices.left_alone(PATCH.id, str(reason)):
                    return original(state, module, **arguments)
            _carry_out(plan, state, module, arguments)
        holds_packed_bytes = _unit(state, module).is_quantized
        result = original(state, module, **arguments)
        if holds_packed_bytes:
            _storage[state._handle] = state._handle.flat_param.dtype
        return result

    return flatten


def _unit(state: Any, module: nn.Module) -> layout.Unit:
    accelerate = sys.modules.get("accelerate.state")
    precision = accelerate.AcceleratorState._shared_state.get("_mixed_precision") if accelerate else None
    return layout.Unit.of(
        module,
        ignored=state._ignored_params,
        compute_dtype=state.mixed_precision.param_dtype,
        mixes_frozen_and_trainable=state._use_orig_params,
        upcasts_trainable=precision not in (None, "no"),
    )


def _carry_out(plan: layout.Plan, state: Any, module: nn.Module, arguments: dict[str, Any]) -> None:
    layer, dtype = next(iter(plan.storage.items()))
    subject = "packed 4-bit weights" + (", kept apart from weights that get cast" if plan.own_units else "")
    notices.repairing(PATCH.id, subject, layer.weight.dtype, f"the same bytes as {notices.dtype_name(dtype)}")
    for layer, dtype in plan.storage.items():
        weight = layer.weight
        weight.data = weight.data.reshape(-1).view(torch.uint8).clone().view(dtype).unsqueeze(1)
        weight.quant_storage = layer.quant_storage = dtype
        layer.quant_state = weight.quant_state  # FSDP replaces the parameter, so the layer has to keep it.
    uncast = dataclasses.replace(state.mixed_precision, param_dtype=None)
    for name, child in list(module.named_modules(remove_duplicate=False)):
        if child in plan.own_units:
            parent, _, attribute = name.rpartition(".")
            precision = uncast if child in plan.storage else state.mixed_precision
            setattr(module.get_submodule(parent), attribute, _own_unit(child, state, precision, arguments))
    if module in plan.storage and plan.storage[module] is not state.mixed_precision.param_dtype:
        state.mixed_precision = uncast


def _own_unit(child: nn.Module, state: Any, precision: Any, arguments: dict[str, Any]) -> nn.Module:
    is_hybrid = "HYBRID" in state.sharding_strategy.name
    mesh = getattr(state, "_device_mesh", None)
    group = (state.process_group, state._inter_node_pg) if is_hybrid else state.process_group
    return torch.distributed.fsdp.FullyShardedDataParallel(
        child,
        **({"process_group": group} if mesh is None else {"device_mesh": mesh}),
        sharding_strategy=state.sharding_strategy,
        cpu_offload=state.cpu_offload,
        backward_prefetch=state.backward_prefetch,
        forward_prefetch=state.forward_prefetch,
        limit_all_gathers=state.limit_all_gathers,
        use_orig_params=state._use_orig_params,
        ignored_states=state._ignored_params,
        mixed_precision=precision,
        **arguments,
    )


def _wrap_first_forward(original: Function) -> Function:
    def init_flat_param_attributes(self: Any) -> Any:
        if _storage.pop(self, self.flat_param.dtype) is not self.flat_param.dtype:
            _storage.clear()  # The other units were cast by the same line.
            notices.warning_of(
                PATCH.id,
                "packed 4-bit weights were cast after FSDP flattened them, which corrupts them. Give the trainable "
                "weights units of their own, and cast only those.",
            )
        return original(self)

    return init_flat_param_attributes
