"""Casts a layer's input to the dtype of its weights."""

from __future__ import annotations

from typing import Any

import torch

from dtype_autofix.intercept import tracing
from dtype_autofix.intercept.calls import Call, Plan
from dtype_autofix.numerics import casting, layers

_INPUTS = ("input", "input1", "input2", "per_sample_weights")


def _weight_of(call: Call) -> Any:
    weight = call.get("weight")
    return call.get("running_mean") if weight is None else weight


def _is_mixed(input: Any, weight: Any) -> bool:
    return casting.is_float(input) and casting.is_float(weight) and input.dtype is not weight.dtype


def cast_inputs(call: Call, names: tuple[str, ...] = (*_INPUTS, "bias")) -> Plan | None:
    weight = _weight_of(call)
    odd = {name: call.get(name).dtype for name in names if _is_mixed(call.get(name), weight)}
    subjects = {"a layer's bias" if name == "bias" else "a layer's input": dtype for name, dtype in odd.items()}
    repairs = [casting.repair_of(subject, dtype, weight.dtype) for subject, dtype in subjects.items()]
    return Plan(repairs, mend=dict.fromkeys(odd, casting.to(weight.dtype))) if odd else None


def product_will_refuse(call: Call) -> bool:
    input, weight = call.get("input"), call.get("weight")
    return _is_mixed(input, weight) and casting.is_sure_to_be_refused(input, weight)


def cast_input_of_norm(call: Call) -> Plan | None:
    input, weight = call.get("input"), _weight_of(call)
    if _is_mixed(input, weight) and input.is_cpu and (input.dtype, weight.dtype) == (torch.bfloat16, torch.float32):
        return cast_inputs(call, ("bias",))  # torch takes this mix, so it has refused something else.
    return cast_inputs(call)


def norm_will_refuse(call: Call) -> bool:
    name, input, weight = call.function.__name__, call.get("input"), _weight_of(call)
    if not _is_mixed(input, weight) or name == "rms_norm" or not tracing.keeps_torchs_kernels():
        return False
    if input.dtype in casting.HALVES and weight.dtype is torch.float32:
        return False
    if name == "instance_norm" and call.get("weight") is None and tracing.RELEASE >= (2, 10):
        return False  # Later releases cast the running statistics.
    return input.is_cpu or casting.is_sure_to_be_refused(input, weight)  # The CPU's autocast leaves norms alone.


def cast_input_of_conv1d(call: Call) -> Plan | None:
    return cast_inputs(call) if layers.is_conv1d(call) else None
