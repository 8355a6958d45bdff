"""Skips a ZeRO step whose gradients are not finite, through the branch that DeepSpeed has for float16 overflow."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

import torch

from dtype_autofix.authoring import PREFIX, Call, Change, DeliberateError, Plan, Repair, after, before, on_refusal

from . import PATCH, norms

_RECENT_STEPS, _FEWEST_SKIPS = 49, 10
"""The run stops once most of its recent steps were skipped, and at least this many. So 25 in a row always do."""
_OPTIMIZERS = {
    "deepspeed.runtime.zero.stage_1_and_2": "DeepSpeedZeroOptimizer",
    "deepspeed.runtime.zero.stage3": "DeepSpeedZeroOptimizer_Stage3",
}


@dataclass
class _Run:
    opted_out: bool = False
    steps: int = 0
    skipped: list[int] = field(default_factory=list)
    """The numbers of the recent steps that were skipped."""


_runs: weakref.WeakKeyDictionary[Any, _Run] = weakref.WeakKeyDictionary()


def changes(module: ModuleType) -> Iterator[Change]:
    if module.__name__ in _OPTIMIZERS:
        optimizer = getattr(module, _OPTIMIZERS[module.__name__])
        yield from norms.changes(module, optimizer)
        yield before(optimizer, "step", _begin_step, when=_is_covered)
        yield on_refusal(optimizer, "step", _skip_zero_step)
    elif module.__name__.endswith("bf16_optimizer"):
        yield before(module, "BF16_Optimizer.step", _begin_step, when=_is_covered)
        yield on_refusal(module, "BF16_Optimizer.step", _skip_bf16_step, is_an_operator=False)
    else:
        yield after(module, "DeepSpeedEngine._configure_optimizer", _note_opt_out)


def _note_opt_out(call: Call) -> None:
    engine = call.args[0]
    # Only the config as it was written tells an explicit false from the default.
    written = engine._config._param_dict
    if any((written.get(name) or {}).get("check_grad_overflow") is False for name in ("bf16", "bfloat16")):
        _runs[engine.optimizer] = _Run(opted_out=True)


def _is_covered(optimizer: Any, *args: Any, **kwargs: Any) -> bool:
    # A GradScaler overflows on purpose and backs off inside the step. ZenFlow updates some weights during backward.
    if getattr(optimizer, "torch_autocast_gradscaler", None) or getattr(optimizer, "zenflow", False):
        return False
    return not _runs.setdefault(optimizer, _Run()).opted_out and getattr(optimizer, "dtype", None) is not torch.float16


def _begin_step(call: Call) -> Plan:
    optimizer = call.args[0]
    run = _runs[optimizer]
    if run.steps in run.skipped:
        optimizer.overflow = False  # Outside float16 nothing else resets it.
    run.steps += 1
    norms.watch(True)
    return Plan(cleanup=functools.partial(norms.watch, False))


def _skip_zero_step(call: Call) -> Plan | None:
    optimizer = call.args[0]
    if not isinstance(call.error, norms.NonFiniteError):
        return None
    if getattr(optimizer, "swap_optimizer", False):
        raise DeliberateError(
            f"{PREFIX} {PATCH.id}: the gradients are not finite. The step cannot be skipped, as they would stay in "
            f"the files on NVMe. Fix by hand: {PATCH.advice.by_hand}"
        )
    buffers, checks_for_itself = _gradient_buffers(optimizer), getattr(optimizer, "check_grad_overflow", False)

    def commit() -> None:
        for buffer in buffers:
            buffer.zero_()
        optimizer.overflow = True
        if checks_for_itself:  # That check has just missed these gradients, and would clear the flag.
            optimizer.check_grad_overflow = False

    cleanup = functools.partial(setattr, optimizer, "check_grad_overflow", True) if checks_for_itself else None
    return _skip(optimizer)._replace(commit=commit, cleanup=cleanup)


def _gradient_buffers(optimizer: Any) -> list[torch.Tensor]:
    """The overflow branch leaves these as they are, and a layer that the next batch does not use is not overwritten."""
    if hasattr(optimizer, "fp32_partitioned_groups_flat"):  # Stage 3.
        masters, others = optimizer.fp32_partitioned_groups_flat, [optimizer.grad_partitions_flat_buffer]
    else:
        masters = optimizer.single_partition_of_fp32_groups
        others = list(optimizer.accumulated_grads_in_cpu.values()) if optimizer.cpu_offload else []
    return [*others, *(master.grad for master in masters if master.grad is not None)]


def _skip_bf16_step(call: Call) -> Plan | None:
    """Stage 1 with float32 accumulation has an optimizer of its own, which asserts that the norm is positive."""
    optimizer = call.args[0]
    if not isinstance(call.error, AssertionError) or not _is_covered(optimizer):
        return None
    if getattr(optimizer, "_global_grad_norm", 0.0) >= 0:
        return None
    return _skip(optimizer)._replace(call=Call(optimizer.clear_hp_grads, (), {}))


def _skip(optimizer: Any) -> Plan:
    run = _runs[optimizer]
    recent = min(run.steps, _RECENT_STEPS)
    run.skipped = [*(step for step in run.skipped if step > run.steps - recent), run.steps]
    detail = f"step {run.steps} of this process, and {len(run.skipped)} of its last {recent}"
    if len(run.skipped) >= _FEWEST_SKIPS and len(run.skipped) > recent / 2:
        raise DeliberateError(
            f"{PREFIX} {PATCH.id}: the gradients were not finite in {len(run.skipped)} of the last {recent} steps. "
            "Each was skipped, so the model is hardly training. Likely causes: a learning rate that is too high, "
            "weights that are already NaN or inf, batches whose labels are all padding, or a loss that divides by 0."
        )
    repair = Repair("an optimizer step", "non-finite gradients", "skipped on every rank", detail=detail)
    # The engine reads the flag too, and then leaves the schedule where it is.
    return Plan([repair], commit=lambda: setattr(optimizer, "overflow", True))
