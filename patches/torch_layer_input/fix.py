"""Casts a layer's input to the dtype of its weights."""

from __future__ import annotations

from types import ModuleType
from typing import Any

import torch

from dtype_autofix.core.engine import Change
from dtype_autofix.intercept import fallbacks, tracing
from dtype_autofix.intercept.calls import Call, Plan
from dtype_autofix.intercept.rules import on_refusal
from dtype_autofix.numerics import casting

_PRODUCTS = {
    "nn.functional.linear": "input weight bias",
    "conv1d": "input weight bias",
    "conv2d": "input weight bias",
    "conv3d": "input weight bias",
    "conv_transpose1d": "input weight bias",
    "conv_transpose2d": "input weight bias",
    "conv_transpose3d": "input weight bias",
}
_NORMS = {
    "layer_norm": "input normalized_shape weight bias",
    "group_norm": "input num_groups weight bias",
    "batch_norm": "input weight bias running_mean running_var",
    "instance_norm": "input weight bias running_mean running_var",
    "rms_norm": "input normalized_shape weight",
}
# GPT-2's Conv1D, in its two homes.
_CALLERS_OF_ADDMM = ("transformers.pytorch_utils", "transformers.modeling_utils")


def changes(module: ModuleType) -> list[Change]:
    return [
        *on_refusal(torch, _PRODUCTS, _cast_input, _product_will_refuse, spares_fallbacks=True),
        *on_refusal(torch, _NORMS, _cast_input_of_norm, _norm_will_refuse, spares_fallbacks=True),
        *on_refusal(torch, {"addmm": "bias input weight"}, _cast_input_of_addmm, _product_will_refuse),
    ]


def _weight_of(call: Call) -> Any:
    weight = call.get("weight")
    return call.get("running_mean") if weight is None else weight


def _is_mixed(input: Any, weight: Any) -> bool:
    return casting.is_float(input) and casting.is_float(weight) and input.dtype is not weight.dtype


def _cast_input(call: Call) -> Plan | None:
    input, weight = call.get("input"), _weight_of(call)
    if not _is_mixed(input, weight):
        return None
    repair = casting.repair_of("a layer's input", input.dtype, weight.dtype)
    return Plan([repair], mend={"input": casting.to(weight.dtype)})


def _product_will_refuse(call: Call) -> bool:
    input, weight = call.get("input"), call.get("weight")
    return _is_mixed(input, weight) and casting.is_sure_to_be_refused(input, weight)


def _cast_input_of_norm(call: Call) -> Plan | None:
    input, weight = call.get("input"), _weight_of(call)
    if _is_mixed(input, weight) and input.is_cpu and (input.dtype, weight.dtype) == (torch.bfloat16, torch.float32):
        return None  # torch takes this mix, so it has refused something else.
    return _cast_input(call)


def _norm_will_refuse(call: Call) -> bool:
    input, weight = call.get("input"), _weight_of(call)
    if not _is_mixed(input, weight) or call.function.__name__ == "rms_norm" or not tracing.keeps_torchs_kernels():
        return False
    if input.dtype in casting.HALVES and weight.dtype is torch.float32:
        return False
    return input.is_cpu or casting.is_sure_to_be_refused(input, weight)  # The CPU's autocast leaves norms alone.


def _cast_input_of_addmm(call: Call) -> Plan | None:
    """Elsewhere addmm is a product like any other. A graph no longer shows the caller, so there the shapes decide."""
    bias, weight = call.get("bias"), call.get("weight")
    if call.kwargs or not (casting.is_float(bias) and casting.is_float(weight)):
        return None
    caller = fallbacks.calling_frame()
    is_in_graph = call.tracer == "graph" or caller.f_code.co_filename.startswith("<eval_with_key")
    if not (is_in_graph or caller.f_globals.get("__name__") in _CALLERS_OF_ADDMM):
        return None
    return _cast_input(call) if bias.dim() == 1 and bias.dtype is weight.dtype else None
