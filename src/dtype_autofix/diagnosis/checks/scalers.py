"""Knows when an overflow is deliberate: a loss scaler raises its scale until the gradients overflow, and backs off."""

from __future__ import annotations

import gc
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from dtype_autofix.intercept.calls import AFTER, Call
from dtype_autofix.recording.records import Location
from dtype_autofix.recording.session import Session

_DEEPSPEEDS_MODULE = "deepspeed.runtime.fp16.loss_scaler"


class LossScalers:
    def __init__(self, session: Session) -> None:
        self._session, self._scalers = session, WeakIdKeyDictionary()
        self._classes_to_search_for: list[type] = []
        self._follow(getattr(torch.amp, "GradScaler", torch.cuda.amp.GradScaler))
        session.when_imported(_DEEPSPEEDS_MODULE, lambda module: self._follow(module.DynamicLossScaler))

    def is_expected_overflow(self, has_inf: bool, location: Location) -> bool:
        """Such gradients are also clipped before the step is skipped. A scale that has fallen to 1 explains nothing."""
        if not (torch._C._current_autograd_node() or (has_inf and not location.layer)):
            return False
        scales = (getattr(scaler, "cur_scale", None) or getattr(scaler, "_scale", None) for scaler in self._all())
        return any(scale is not None and float(scale) > 1 for scale in scales)

    def _follow(self, kind: type) -> None:
        self._session.add(kind, "__init__", AFTER, self._note_a_new_scaler)
        self._classes_to_search_for.append(kind)

    def _all(self) -> list[Any]:
        """Some may be older than the session. Searching for those is slow, so it waits for the first overflow."""
        while self._classes_to_search_for:
            kind = self._classes_to_search_for.pop()
            for each in gc.get_objects():
                if issubclass(type(each), kind):
                    self._scalers[each] = True
        return list(self._scalers)

    def _note_a_new_scaler(self, call: Call) -> None:
        self._scalers[call.args[0]] = True
