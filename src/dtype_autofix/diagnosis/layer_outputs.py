"""Measures what each layer returns: its largest magnitude, and with shadows its drift. It keeps one row for each."""

from __future__ import annotations

import math
import time
import weakref
from collections.abc import Callable
from types import ModuleType
from typing import Any, Protocol

import torch
from torch import Tensor

from dtype_autofix.context import dynamo
from dtype_autofix.core.events import dtype_name
from dtype_autofix.core.gates import has_release
from dtype_autofix.diagnosis import mode, pauses
from dtype_autofix.diagnosis.plain_tensors import HIGHEST_MASK, LOWEST_SCORE, is_plain, named_tensors_in
from dtype_autofix.diagnosis.state import SharedState
from dtype_autofix.intercept.calls import BEFORE, Plan
from dtype_autofix.numerics import casting
from dtype_autofix.recording.findings import LayerOutputs
from dtype_autofix.recording.layer_names import LayerName
from dtype_autofix.recording.sinks import Recorder

_MEASURED = frozenset([*casting.FLOATS, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64])
_LACKS_HALF_KERNELS = has_release("torch", "<2.3")
_Rows = dict[tuple[LayerName, bool], LayerOutputs]
"""By a layer's name, and whether it has returned floats."""


class Shadows(Protocol):
    def after_a_layer(self, layer: Any, returned: Any) -> None: ...

    def compare_with_its_shadow(self, tensor: Tensor) -> tuple[Tensor, float | None]: ...


class LayerWatch:
    def __init__(self, state: SharedState) -> None:
        self._state, self._hook = state, None
        self._names: dict[int, tuple[weakref.ref[Any], LayerName]] = {}
        self._rows: dict[Recorder, _Rows] = {}
        self.shadows: Shadows | None = None
        self._add_the_hook()
        state.session.on_close(self.pause)
        state.session.on_fork(self._rows.clear)
        state.session.when_imported("torch._dynamo", self._pause_in_compiled_layers)

    def pause(self) -> Callable[[], Any]:
        """Take off the hook on all layers, with which dynamo would warn, and trace them in another way."""
        hook, self._hook = self._hook, None
        if hook is None:
            return lambda: None
        hook.remove()
        return self._add_the_hook

    def finish(self, recorder: Recorder) -> None:
        for row in self._rows.pop(recorder, {}).values():
            recorder.write(row)

    def _add_the_hook(self) -> None:
        if self._hook is None and mode.MODE.receiver is not None:
            self._hook = torch.nn.modules.module.register_module_forward_hook(self._after_a_layer)

    def _pause_in_compiled_layers(self, module: ModuleType) -> None:
        if "__call__" in vars(layer := module.eval_frame.OptimizedModule):
            self._state.session.add(layer, "__call__", BEFORE, lambda call: Plan(cleanup=self.pause()))

    @dynamo.skip_frames_of
    def _after_a_layer(self, layer: Any, args: Any, returned: Any) -> None:
        if not dynamo.is_tracing():  # Another thread may have put the hook back.
            dynamo.call_without_dynamo(self._measure, layer, returned)

    def _measure(self, layer: Any, returned: Any) -> None:
        if not pauses.may_read_values():
            return
        resume = mode.leave()
        try:
            self._state.safely(self._add, layer, returned)
        finally:
            resume()
        if self.shadows:
            self.shadows.after_a_layer(layer, returned)

    def _add(self, layer: Any, returned: Any) -> None:
        tensors = [returned] if is_plain(returned) else [each for _, each in named_tensors_in(returned)]
        if len(tensors) > 1:
            tensors = [each for each in tensors if each.is_floating_point()] or tensors
        largest, is_finite, drift = -1.0, True, -1.0
        for tensor in tensors:
            if tensor.dtype in _MEASURED and tensor.numel():
                tensor = tensor.detach() if tensor.requires_grad else tensor
                size, has_only_finite = _largest_in(tensor, layer)
                if self.shadows and tensor.is_floating_point():
                    shadow, share = self.shadows.compare_with_its_shadow(tensor)
                    size = size if shadow is tensor else _largest_in(shadow, layer)[0]
                    drift = drift if share is None else max(drift, share)
                largest, is_finite = max(largest, size), is_finite and has_only_finite
        key = (name := self._name_of(layer)), bool(tensors) and tensors[0].is_floating_point()
        for recorder in self._state.recorders:
            rows = self._rows.get(recorder) or self._rows.setdefault(recorder, {})
            if (row := rows.get(key)) is None:
                row = LayerOutputs(*name, dtype_name(tensors[0].dtype) if tensors else "", time.time())
            elif largest <= row.largest and drift <= row.drift and is_finite >= row.is_finite:
                continue
            worst = max(largest, row.largest), is_finite and row.is_finite, max(drift, row.drift)
            rows[key] = row = LayerOutputs(*row[:4], *worst)
            # A process that is killed has still told the order of magnitude.
            recorder.write(row, (key, math.frexp(row.largest)[1], row.is_finite))

    def _name_of(self, layer: Any) -> LayerName:
        known = self._names.get(key := id(layer))
        if known is None:
            forget = lambda _: self._names.pop(key, None)  # noqa: E731
            known = self._names[key] = weakref.ref(layer, forget), self._state.locator.name_of_the_running(layer)
        return known[1]


def _largest_in(tensor: Tensor, layer: Any) -> tuple[float, bool]:
    """The largest finite magnitude, or -1 if there is none, and whether all values are finite. Masks are left out."""
    if _LACKS_HALF_KERNELS and tensor.is_cpu and tensor.dtype in casting.HALVES:
        tensor = tensor.float()
    lowest, highest = map(Tensor.item, torch.aminmax(tensor))
    if lowest > HIGHEST_MASK and highest < math.inf:
        return float(max(-lowest, highest)), True
    is_finite = tensor.isfinite()
    counts = is_finite if not _has_a_mask(tensor, layer) else is_finite & (tensor > HIGHEST_MASK)
    has_only_finite = bool((is_finite if counts is is_finite else is_finite | tensor.isneginf()).all())
    return float(tensor.where(counts, tensor.new_zeros(())).abs().max()) if counts.any() else -1.0, has_only_finite


def _has_a_mask(tensor: Tensor, layer: Any) -> bool:
    """Whether the lowest value is a round one, far below all the ordinary ones. An outlier feature is just as low."""
    if layer._parameters and not layer._modules:  # Such as a linear layer or a norm.
        return False
    is_low = tensor <= HIGHEST_MASK
    if not is_low.any() or not (is_low | (tensor > LOWEST_SCORE)).all():
        return False
    lowest = -float(tensor.where(is_low & tensor.isfinite(), tensor.new_zeros(())).min())
    if is_low.all():
        return lowest > 1e30
    # Such as 1e4, 5e4, 1e9, and any dtype's limit, which is just below a power of 2.
    return not lowest or abs(lowest / float(f"{lowest:.0e}") - 1) < 0.004 or math.frexp(lowest)[0] > 0.996
