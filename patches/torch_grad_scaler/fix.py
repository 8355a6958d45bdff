"""Makes half-precision trainable weights float32 when a GradScaler has refused their gradients."""

from __future__ import annotations

import functools
import itertools
from types import ModuleType
from typing import Any

import torch

from dtype_autofix.authoring import Call, Change, Plan, casting, master_weights, on_refusal, resumes


def changes(module: ModuleType) -> list[Change]:
    scaler = getattr(torch.amp, "GradScaler", torch.cuda.amp.GradScaler)
    # For a fused optimizer, `step` skips `unscale_` and runs the same kernel through the second of these.
    table = dict.fromkeys(["unscale_", "_check_inf_per_device"], "")
    return [on_refusal(scaler, table, _make_weights_float32, is_an_operator=False), *resumes.changes()]


def _make_weights_float32(call: Call) -> Plan | None:
    scaler, optimizer = call.get("self"), call.get("optimizer")
    # The scaler also raises when it is used out of turn. These two errors are the ones about a dtype.
    is_early = "unscale FP16" in str(call.error)
    if not is_early and "BFloat16" not in str(call.error):
        return None
    is_refused = functools.partial(_is_refused, lacks_bfloat16=not is_early)
    weights = list(filter(is_refused, master_weights.trainable(optimizer, casting.HALVES)))
    if not weights:
        return None
    # Only a loaded scaler starts with steps behind it, and it cannot have taken them on these weights as they are.
    if getattr(scaler, "_init_growth_tracker", 0):
        raise resumes.refusal()
    has_unscaled = not is_early and call.function.__name__ == "unscale_"
    unscaled = _unscaled_before_the_refusal(optimizer) if has_unscaled else []
    while hasattr(optimizer, "optimizer"):  # accelerate and Lightning hand over a wrapper.
        optimizer = optimizer.optimizer
    plan, scale = master_weights.plan(optimizer, weights), scaler.get_scale()

    def commit() -> None:
        assert plan.commit is not None
        plan.commit()
        for weight in unscaled:
            weight.grad.mul_(scale)

    return plan._replace(commit=commit)


def _is_refused(weight: torch.Tensor, lacks_bfloat16: bool = True) -> bool:
    """There is a bfloat16 kernel for the CPU, and none for CUDA."""
    return weight.dtype is torch.float16 or (weight.dtype is torch.bfloat16 and (lacks_bfloat16 or not weight.is_cpu))


def _unscaled_before_the_refusal(optimizer: Any) -> list[torch.Tensor]:
    """The scaler takes the gradients by device and then by dtype, as it first meets each, until the kernel refuses."""
    batches: dict[Any, dict[Any, list[torch.Tensor]]] = {}
    for weight in (weight for group in optimizer.param_groups for weight in group["params"]):
        if weight.grad is not None:
            batches.setdefault(weight.device, {}).setdefault(weight.dtype, []).append(weight)
    in_order = (weight for by_dtype in batches.values() for batch in by_dtype.values() for weight in batch)
    return list(itertools.takewhile(lambda weight: not _is_refused(weight), in_order))
