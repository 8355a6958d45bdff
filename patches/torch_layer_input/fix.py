"""Casts a layer's input to the dtype of its weights."""

from __future__ import annotations

from types import ModuleType
from typing import Any

import torch

from dtype_autofix.authoring import (
    Call,
    Change,
    Plan,
    before,
    casting,
    dynamo,
    has_release,
    layers,
    narrowing,
    on_refusal,
    shards,
)

from . import experts, multihead, norms, recurrent

_INPUTS = ("input", "input1", "input2", "per_sample_weights")
_PRODUCTS = {
    **dict.fromkeys(["nn.functional.linear", "conv1d", "conv2d", "conv3d"], "input weight bias"),
    **dict.fromkeys(["conv_transpose1d", "conv_transpose2d", "conv_transpose3d"], "input weight bias"),
}
_OTHERS = {
    **dict.fromkeys(["prelu", "Tensor.prelu"], "input weight"),
    **dict.fromkeys(["convolution", "conv_tbc"], "input weight bias"),
    **dict.fromkeys(["_C._nn.fractional_max_pool2d", "_C._nn.fractional_max_pool3d"], "input size output_size weight"),
    "bilinear": "input1 input2 weight bias",
    "embedding_bag": "weight indices offsets scale_grad_by_freq mode sparse per_sample_weights",
}


def changes(module: ModuleType) -> list[Change]:
    return [
        on_refusal(torch, _PRODUCTS, _cast_input_of_a_product, will_refuse=_product_will_refuse),
        on_refusal(torch, norms.TABLE, _cast_input_of_norm, will_refuse=_norm_will_refuse),
        before(
            torch, norms.BATCH_NORMS, _cast_ahead_of_the_statistics, when=_may_spoil_statistics, is_an_operator=True
        ),
        on_refusal(torch, _OTHERS, _cast_inputs),
        on_refusal(torch, {"addmm": "bias input weight"}, _cast_input_of_conv1d, will_refuse=_product_will_refuse),
        *experts.changes(),
        *multihead.changes(),
        *recurrent.changes(),
    ]


def _weight_of(call: Call) -> Any:
    weight = call.get("weight")
    return call.get("running_mean") if weight is None else weight


def _is_mixed(input: Any, weight: Any) -> bool:
    return casting.is_float(input) and casting.is_float(weight) and input.dtype is not weight.dtype


def _cast_inputs(call: Call, names: tuple[str, ...] = (*_INPUTS, "bias")) -> Plan | None:
    weight = _weight_of(call)
    odd = {name: call.get(name).dtype for name in names if _is_mixed(call.get(name), weight)}
    found = {"bias" if name == "bias" else "input": dtype for name, dtype in odd.items()}
    repairs = [casting.repair_of_layer(operand, dtype, weight.dtype) for operand, dtype in found.items()]
    if not odd:
        return None
    norm = norms.scaling_of(call)
    casts = {name: narrowing.to(weight.dtype, call, norm if name == "input" else None) for name in odd}
    if call.tracer == "shards":
        casts = {name: shards.outside(cast) for name, cast in casts.items()}
    if norm and norm.running_variance is not None:  # A replay may be for another layer, with other statistics.
        return Plan(repairs, call=call.with_casts(casts))
    return Plan(repairs, replayed_casts=casts)


def _cast_input_of_a_product(call: Call) -> Plan | None:
    input, weight = call.get("input"), call.get("weight")
    if casting.is_float(input) and casting.is_complex(weight):
        repair = casting.repair_of_layer("input", input.dtype, weight.dtype)
        return None if repair.lossy else Plan([repair], call=call.replace(input=input.to(weight.dtype)))
    return _cast_inputs(call)


def _product_will_refuse(call: Call) -> bool:
    input, weight = call.get("input"), call.get("weight")
    # With more dimensions, the bias may be added afterwards, which promotes.
    compared = [input, call.get("bias")] if call.tracer == "shards" and input.dim() == 2 else [input]
    return any(_is_mixed(each, weight) and casting.is_sure_to_be_refused(each, weight) for each in compared)


def _cast_input_of_norm(call: Call) -> Plan | None:
    input, weight = call.get("input"), _weight_of(call)
    if _is_mixed(input, weight) and input.is_cpu and (input.dtype, weight.dtype) == (torch.bfloat16, torch.float32):
        return _cast_inputs(call, ("bias",))  # torch takes this mix, so it has refused something else.
    return _cast_inputs(call)


def _norm_will_refuse(call: Call) -> bool:
    name, input, weight = call.function.__name__, call.get("input"), _weight_of(call)
    if not _is_mixed(input, weight) or name == "rms_norm" or not dynamo.keeps_torchs_kernels():
        return False
    if input.dtype in casting.HALVES and weight.dtype is torch.float32:
        return False
    if name == "instance_norm" and call.get("weight") is None and has_release("torch", ">=2.10"):
        return False  # Later releases cast the running statistics.
    if name in norms.BATCH_NORMS and not input.is_cpu:
        moved = call.get("running_mean") if call.get("training") else None  # In evaluation they are converted.
        return _is_beyond_cudas_batch_norm(input, call.get("weight"), call.get("bias"), moved)
    return input.is_cpu or casting.is_sure_to_be_refused(input, weight)  # The CPU's autocast leaves norms alone.


def _may_spoil_statistics(
    input: Any = None,
    weight: Any = None,
    bias: Any = None,
    running_mean: Any = None,
    running_var: Any = None,
    training: Any = False,
    *_: Any,
    **__: Any,
) -> bool:
    """CUDA's batch norm moves the running statistics first, and compares the dtypes afterwards."""
    moves_statistics = training is True and isinstance(running_mean, torch.Tensor) and isinstance(input, torch.Tensor)
    return moves_statistics and _is_beyond_cudas_batch_norm(input, weight, bias, running_mean)


def _is_beyond_cudas_batch_norm(input: Any, weight: Any, bias: Any, running_mean: Any) -> bool:
    """It computes in float32, or in float64 for such input, and reads its other operands without converting them."""
    computed_in = torch.float64 if input.dtype is torch.float64 else torch.float32
    for each in weight, bias:
        if each is not None and each.dtype is not input.dtype and each.dtype is not computed_in:
            return True
    return running_mean is not None and (running_mean.dtype is torch.float64) != (computed_in is torch.float64)


def _cast_ahead_of_the_statistics(call: Call) -> Plan | None:
    """A graph's kernels may take any mix, so there `_norm_will_refuse` decides."""
    plan = None if call.tracer == "graph" else _cast_input_of_norm(call)
    return plan and plan._replace(averts=(RuntimeError,))


def _cast_input_of_conv1d(call: Call) -> Plan | None:
    return _cast_inputs(call) if layers.is_conv1d(call) else None
