"""Skips a ZeRO step whose gradients are not finite, through the branch that DeepSpeed has for float16 overflow."""

from __future__ import annotations

import functools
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
        yield Wrap(optimizer, "step", functools.partial(_wrap_step, _step_zero, _skip_zero))
    elif module.__name__.endswith("bf16_optimizer"):
        yield Wrap(module, "BF16_Optimizer.step", functools.partial(_wrap_step, _step_bf16, _skip_bf16))
    else:
        yield Wrap(module, "DeepSpeedEngine._configure_optimizer", _wrap_configure)


def _wrap_configure(original: Function) -> Function:
    def _configure_optimizer(self: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(self, *args, **kwargs)
        # Only the config as it was written tells an explicit false from the default.
        written = self._config._param_dict
        if any((written.get(name) or {}).get("check_grad_overflow") is False for name in ("bf16", "bfloat16")):
            _runs[self.optimizer] = _Run(opted_out=True)
        return result

    return _configure_optimizer


def _wrap_step(try_step: Function, skip: Function, original: Function) -> Function:
    def step(self: Any, *args: Any, **kwargs: Any) -> Any:
        run = _runs.setdefault(self, _Run())
        if run.opted_out or getattr(self, "dtype", None) is torch.float16:
            return original(self, *args, **kwargs)
        run.steps += 1
        if run.skips_in_a_row:
            self.overflow = False  # Outside float16 nothing else resets it.
        take_step = functools.partial(original, self, *args, **kwargs)
        try:
            result = try_step(self, take_step)
        except norms.NonFiniteError:
            pass
        else:
            run.skips_in_a_row = 0
            return result
        run.skips_in_a_row += 1
        _report(run)
        self.overflow = True  # The engine reads this, and then leaves the schedule where it is.
        return skip(self, take_step)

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


def _step_zero(optimizer: Any, step: Function) -> Any:
    with norms.watching():
        return step()


def _skip_zero(optimizer: Any, step: Function) -> Any:
    if not getattr(optimizer, "check_grad_overflow", False):
        return step()
    # DeepSpeed's own check has just missed these gradients, and would clear the flag.
    optimizer.check_grad_overflow = False
    try:
        return step()
    finally:
        optimizer.check_grad_overflow = True


def _step_bf16(optimizer: Any, step: Function) -> Any:
    """Stage 1 with float32 accumulation has an optimizer of its own, which asserts that the norm is positive."""
    optimizer._global_grad_norm = 0.0
    try:
        return step()
    except AssertionError:
        if optimizer._global_grad_norm >= 0:
            raise
        raise norms.NonFiniteError from None


def _skip_bf16(optimizer: Any, step: Function) -> None:
    optimizer.clear_hp_grads()
