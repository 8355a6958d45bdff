"""The cast that a repair makes of an operand. It declines where narrowing would destroy what the values say.

The tests wait for the device. So a line stops being tested once a few of its calls have shown ordinary activations.
A cast from float64 waits anyway, and is tested at every call.
"""

from __future__ import annotations

import contextlib
import weakref
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from dtype_autofix.context import dynamo, shards, tracers
from dtype_autofix.intercept.calls import Call
from dtype_autofix.numerics import casting, information, values
from dtype_autofix.numerics.information import Norm
from dtype_autofix.source.stack import PerLine

_CALLS_TO_TEST = 4
_MOST_WIDTHS = 64
"""Where the last dimension is a length, each batch may have another."""
_passes_by_line: PerLine[Counter[Any]] = PerLine(Counter)
_passes_by_graph: weakref.WeakKeyDictionary[Any, Counter[Any]] = weakref.WeakKeyDictionary()


def to(dtype: torch.dtype, call: Call, norm: Norm | None = None) -> Callable[[Tensor], Tensor]:
    """Return the cast for an operand of this call. It can be replayed, since it makes every test itself."""
    convert, name = casting.to(dtype), call.function.__name__
    recorder = tracers.graph_recorder()
    passes = _passes_by_graph.setdefault(recorder, Counter()) if recorder else _passes_by_line.here()
    if call.tracer == "graph" and not recorder and dynamo.translator():
        return convert  # Dynamo only asks for the result's shape here. The call is traced again for the graph.

    def cast(tensor: Tensor) -> Tensor:
        result = convert(tensor)
        if not casting.loses_precision(tensor.dtype, dtype) or shards.differs_by_rank(tensor):
            return result
        # One line can call a whole model, whose inputs are told from its activations by their width.
        key = (name, tensor.dtype, dtype, str(tensor.shape[-1:]))
        is_early = passes[key] < _CALLS_TO_TEST and len(passes) < _MOST_WIDTHS
        if is_early or tensor.dtype is torch.float64:
            result, has_shown_something = _tested(shards.local(tensor), result, norm, is_early)
            passes.update([key] * has_shown_something)
        return result

    return cast


def _tested(tensor: Tensor, result: Tensor, norm: Norm | None, is_early: bool) -> tuple[Tensor, bool]:
    """A late batch may be tiny without any fault, so only early ones must not vanish."""
    # Checkpointing must not find an operator here that it misses when it runs the line again.
    with contextlib.nullcontext() if tracers.is_symbolic(tensor) else values.unobserved():
        if any(type(size) is int and size == 0 for size in tensor.shape):
            return result, False
        tensor = tensor.detach()
        vanishing = [information.vanishing(tensor, result.dtype)] if is_early else []
        for loss in (*vanishing, *information.losses(tensor, result.dtype, norm)):
            result = values.require(~loss.has_happened, result, loss.reason, loss.by_hand)
        if not is_early or not values.can_be_read(tensor):
            return result, is_early
        return result, values.read(information.has_varied_fractions(tensor)) is not False
