"""Knows when an overflow is deliberate: a loss scaler raises its scale until the gradients overflow, and backs off."""

from __future__ import annotations

import gc
import sys
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from dtype_autofix.context import dynamo
from dtype_autofix.intercept.calls import BEFORE, Call
from dtype_autofix.recording.records import Location
from dtype_autofix.recording.session import Session

_GradScaler = getattr(torch.amp, "GradScaler", torch.cuda.amp.GradScaler)


class LossScalers:
    def __init__(self, session: Session) -> None:
        self._in_use = WeakIdKeyDictionary()
        """The scalers that have scaled a loss, and have not been updated since."""
        session.add(_GradScaler, "scale", BEFORE, self._note_a_scaled_loss, _is_eager)
        session.add(_GradScaler, "update", BEFORE, self._note_an_update, _is_eager)

    def is_expected_overflow(self, has_inf: bool, location: Location) -> bool:
        """Such gradients are also clipped before the step is skipped."""
        if not (torch._C._current_autograd_node() or (has_inf and not location.layer)):
            return False
        return any(map(_is_scaling, list(self._in_use))) or any(map(_is_scaling, _other_scalers()))

    def _note_a_scaled_loss(self, call: Call) -> None:
        self._in_use[call.args[0]] = True

    def _note_an_update(self, call: Call) -> None:
        self._in_use.pop(call.args[0], None)


def _is_eager(*_: Any, **__: Any) -> bool:
    return not dynamo.is_tracing()


def _is_scaling(scaler: Any) -> bool:
    """A scale that has fallen to 1 explains nothing."""
    scale = getattr(scaler, "cur_scale", None) or getattr(scaler, "_scale", None)
    return scale is not None and float(scale) > 1


def _other_scalers() -> list[Any]:
    """Search for the scalers of FSDP and DeepSpeed, which scale in their own ways. That is slow, and seldom needed."""
    kinds = [kind for kind in _GradScaler.__subclasses__() if "scale" in vars(kind)]
    if module := sys.modules.get("deepspeed.runtime.fp16.loss_scaler"):
        kinds.append(module.DynamicLossScaler)
    classes = tuple(kinds)
    return [each for each in gc.get_objects() if issubclass(type(each), classes)] if classes else []
