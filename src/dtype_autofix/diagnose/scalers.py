"""Knows when an overflow is deliberate: a loss scaler raises its scale until the gradients overflow, and backs off."""

from __future__ import annotations

from types import ModuleType

import torch
from torch.utils.weak import WeakIdKeyDictionary

from dtype_autofix.core import engine
from dtype_autofix.diagnose import places
from dtype_autofix.intercept import targets
from dtype_autofix.intercept.calls import AFTER, Call

_scalers = WeakIdKeyDictionary()


def watch() -> None:
    _watch_class(getattr(torch.amp, "GradScaler", torch.cuda.amp.GradScaler))
    engine.when_imported("deepspeed.runtime.fp16.loss_scaler", _watch_deepspeed)


def _watch_deepspeed(module: ModuleType) -> None:
    _watch_class(module.DynamicLossScaler)


def _watch_class(scaler: type) -> None:
    targets.add_internal_hook(scaler, "__init__", AFTER, _note_scaler)


def _note_scaler(call: Call) -> None:
    _scalers[call.args[0]] = True


def excuses(has_inf: bool) -> bool:
    """Such gradients are also clipped before the step is skipped. A scale that has fallen to 1 excuses nothing."""
    if not (torch._C._current_autograd_node() or (has_inf and not places.here().layer)):
        return False
    scales = (getattr(scaler, "cur_scale", None) or getattr(scaler, "_scale", None) for scaler in _scalers)
    return any(scale is not None and float(scale) > 1 for scale in scales)
