"""Skips a ZeRO step whose gradients are not finite, through the branch that DeepSpeed has for float16 overflow."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch

from dtype_autofix import notices
from dtype_autofix.wrapping import Change, Function, Wrap

from . import PATCH, norms

MAX_SKIPS_IN_A_ROW = 25
_OPTIMIZERS = {
    "deepspeed.runtime.zero.stage_1_and_2": "DeepSpeedZeroOptimizer",
    "deepspeed.runtime.zero.stage3": "DeepSpeedZeroOptimizer_Stage3",
}


@dataclass
class _Run:
    opted_out: bool = False
    steps: int = 0
    skips_in_a_row: int = 0


_runs: weakref.WeakKeyDictionary[Any, _Run] = weakref.WeakKeyDictionary()


def changes(module: ModuleType) -> Iterator[Change]:
    if module.__name__ in _OPTIMIZERS:
        optimizer = getattr(module, _OPTIMIZERS[module.__name__])
        yield from norms.changes(module, optimizer)
        yield Wrap(optimizer, "step", _wrap_step)
    else:
        yield Wrap(module, "DeepSpeedEngine._configure_zero_optimizer", _wrap_configure)


def _wrap_configure(original: Function) -> Function:
    def _configure_zero_optimizer(self: Any, *args: Any, **kwargs: Any) -> Any:
        optimizer = original(self, *args, **kwargs)
        # Only the config as it was written tells an explicit false from the default.
        written = self._config._param_dict
        if any((written.get(name) or {}).get("check_grad_overflow") is False for name in ("bf16", "bfloat16")):
            _runs[optimizer] = _Run(opted_out=True)
        return optimizer

    return _configure_zero_optimizer


def _wrap_step(original: Function) -> Function:
    def step(self: Any, *args: Any, **kwargs: Any) -> Any:
        run = _runs.setdefault(self, _Run())
        if run.opted_out or self.dtype is torch.float16:
            return original(self, *args, **kwargs)
        run.steps += 1
        if run.skips_in_a_row:
            self.overflow = False  # Outside float16 nothing else resets it.
        try:
            with norms.watching():
                result = original(self, *args, **kwargs)
        except norms.NonFiniteError:
            pass
        else:
            run.skips_in_a_row = 0
            return result
        run.skips_in_a_row += 1
        _report(run)
        return _take_overflow_branch(self, lambda: original(self, *args, **kwargs))

    return step


def _report(run: _Run) -> None:
    if run.skips_in_a_row >= MAX_SKIPS_IN_A_ROW:
        raise RuntimeError(
            f"{notices.PREFIX} {PATCH.id}: the gradients were not finite in {run.skips_in_a_row} steps in a row. "
            "Each was skipped, so the model is not training. Likely causes: a learning rate that is too high, "
            "weights that are already NaN or inf, batches whose labels are all padding, or a loss that divides by 0."
        )
    detail = f"step {run.steps} of this process, {run.skips_in_a_row} in a row"
    notices.repairing(PATCH.id, "an optimizer step", "non-finite gradients", "skipped on every rank", detail=detail)


def _take_overflow_branch(optimizer: Any, step: Function) -> Any:
    optimizer.overflow = True
    if not getattr(optimizer, "check_grad_overflow", False):
        return step()
    # DeepSpeed's own check has just missed these gradients, and would clear the flag.
    optimizer.check_grad_overflow = False
    try:
        return step()
    finally:
        optimizer.check_grad_overflow = True
