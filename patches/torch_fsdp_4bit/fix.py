"""Lets FSDP1 flatten 4-bit weights, by viewing their bytes as floats and keeping every cast away from them."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import sys
import weakref
from types import ModuleType
from typing import Any

import torch
from torch import nn

from dtype_autofix.authoring import (
    PREFIX,
    Call,
    Change,
    Decline,
    DeliberateError,
    Diagnostic,
    Plan,
    Repair,
    before,
    dtype_name,
    warn_of,
)

from . import PATCH, layout

# The storage dtype of each flat parameter that holds packed bytes, by its handle.
_storage: weakref.WeakKeyDictionary[Any, torch.dtype] = weakref.WeakKeyDictionary()
_repaired_layers: weakref.WeakSet[nn.Module] = weakref.WeakSet()
_ARGUMENTS = ["device_id", "param_init_fn", "sync_module_states"]
_LATE_CAST = (
    "packed 4-bit weights were cast after FSDP flattened them, which corrupts them. Give the trainable weights units "
    "of their own, and cast only those."
)


def changes(module: ModuleType) -> list[Change]:
    names = list(inspect.signature(module._init_param_handle_from_module).parameters)
    if names[2:] != _ARGUMENTS:
        raise TypeError(f"_init_param_handle_from_module takes {names}")
    handle = sys.modules["torch.distributed.fsdp._init_utils"].FlatParamHandle
    # Before the call, since two of the faults raise nothing, and a unit that has failed cannot be set up again.
    return [
        before(module, "_init_param_handle_from_module", _lay_out, when=lambda *_, **__: "bitsandbytes" in sys.modules),
        before(handle, "init_flat_param_attributes", _check_for_a_late_cast, when=_storage.__contains__),
    ]


def _lay_out(call: Call) -> Plan | None:
    state, module = (call.get(name) for name in call.names[:2])
    unit = _unit(state, module)
    if not unit.is_quantized:
        return None
    if not unit.has_fault:
        return Plan(finish=functools.partial(_note_storage, state))
    try:
        plan = layout.plan(unit)
    except Decline as reason:
        if unit.flattens:
            _warn(f"casts will corrupt the packed 4-bit weights, and {reason}")
        raise
    layer, dtype = next(iter(plan.storage.items()))
    subject = "packed 4-bit weights" + (", kept apart from weights that get cast" if plan.own_units else "")
    return Plan(
        [Repair(subject, layer.weight.dtype, f"the same bytes as {dtype_name(dtype)}")],
        commit=functools.partial(_carry_out, plan, state, module, {name: call.get(name) for name in _ARGUMENTS}),
        finish=None if plan.own_units >= plan.storage.keys() else functools.partial(_note_storage, state),
        averts=() if unit.flattens else (ValueError,),
    )


def _note_storage(state: Any, result: Any) -> Any:
    _storage[state._handle] = state._handle.flat_param.dtype
    return result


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
    for layer, dtype in plan.storage.items():
        _repaired_layers.add(layer)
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


def _warn(message: str) -> None:
    diagnostic = Diagnostic("warning", "packed 4-bit weights", torch.uint8, message)
    warn_of(PATCH.id, diagnostic)


def _check_for_a_late_cast(call: Call) -> None:
    handle = call.args[0]
    if _storage.pop(handle) is handle.flat_param.dtype:
        return
    # Without the repair, such a job would not have got this far.
    if any(each.module in _repaired_layers for each in handle.flat_param._param_infos):
        raise DeliberateError(f"{PREFIX} {PATCH.id}: {_LATE_CAST}")
    _storage.clear()  # The other units were cast by the same line.
    _warn(_LATE_CAST)
