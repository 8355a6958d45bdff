"""Repeats a repair without having the call refused again, since a refusal costs far more than most repairs.

This is the hot path of a repaired program, so it asks no rule.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from dtype_autofix.context import autocast
from dtype_autofix.core import events
from dtype_autofix.intercept import fallbacks, faults
from dtype_autofix.intercept.calls import UNTOUCHED, Call, Function, Plan, Rule
from dtype_autofix.intercept.guard import is_out_of_memory
from dtype_autofix.source.stack import Position

if TYPE_CHECKING:
    from dtype_autofix.source.handler_bodies import Raised

_MOST_KEYS = 1024
_MISSES_THAT_COST_A_REFUSAL = 32
"""Every call of a target looks for its replays, so a fault that is rarer than this is cheaper without one."""
_PLAIN_TENSORS = frozenset([Tensor, torch.nn.Parameter])
_SEQUENCES = frozenset([list, tuple, torch.Size])
_CONSTANTS = frozenset(
    [type(None), type(...), bool, int, float, str, torch.dtype, torch.device, torch.layout, torch.memory_format]
)
_saved_tensor_hooks = getattr(torch._C._autograd, "_top_saved_tensors_default_hooks", None)


class _Replay(NamedTuple):
    casts: list[tuple[int | str, Function]]
    finish: Function | None
    repairs: list[events.Fault]
    rule: Rule
    error: Raised | None


class _NoKey(Exception):
    """An argument can be neither compared nor kept, so there is no telling whether torch would refuse the call."""


class Replays:
    """The repairs that one target has made, by all that a refusal can depend on, and then by the user's statement.

    The notice was about that statement.
    """

    def __init__(self) -> None:
        self.known: dict[tuple[Any, ...], dict[Position, _Replay]] = {}
        self._misses_in_a_row = 0

    def forget(self) -> None:
        self.known = {}

    def add(self, call: Call, rule: Rule, plan: Plan) -> None:
        if not plan.replayed_casts or call.tracer or _is_watched() or faults.repair_subscribers:
            return
        try:
            key = _key(call.args, call.kwargs)
        except _NoKey:
            return
        if len(self.known) >= _MOST_KEYS:
            self.forget()
        casts = [(call.place_of(name), cast) for name, cast in plan.replayed_casts.items()]
        error = fallbacks.error_at_stake(rule, call, plan)
        replay = _Replay(casts, plan.finish, faults.build_faults(plan, rule, call), rule, error)
        self.known[key] = {Position.of_this_call(): replay, **self.known.get(key, {})}
        self._misses_in_a_row = 0

    def run(self, function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """An error of the mended call comes out as it is: the call may have written something, so it is not retried."""
        mended, keywords = list(args), dict(kwargs)
        if (replay := self._cast(mended, keywords)) is None:
            self._misses_in_a_row += 1
            if self._misses_in_a_row > _MISSES_THAT_COST_A_REFUSAL:
                self.forget()
            return UNTOUCHED
        self._misses_in_a_row = 0
        result = function(*mended, **keywords)
        for fault in replay.repairs:
            events.publish(fault)
        return replay.finish(result) if replay.finish else result

    def _cast(self, args: list[Any], kwargs: dict[str, Any]) -> _Replay | None:
        """If a cast declines or fails, the call takes the long way, which knows what to do about that."""
        try:
            for position, replay in ({} if _is_watched() else self.known.get(_key(args, kwargs), {})).items():
                # One line can be reached from ordinary code, and from a probe that expects its error.
                if position.is_current() and not fallbacks.find(replay.rule, replay.error):
                    for place, cast in replay.casts:
                        holder: Any = kwargs if type(place) is str else args
                        holder[place] = cast(holder[place])
                    return replay
        except Exception as error:
            if is_out_of_memory(error):
                raise
        return None


def _key(args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Any, ...]:
    lowered = torch._C._is_any_autocast_enabled() and (autocast.dtype_on("cpu"), autocast.dtype_on("cuda"))
    return (lowered, torch.get_default_dtype(), *kwargs, _describe((*args, *kwargs.values())))


def _describe(values: Any) -> tuple[Any, ...]:
    """Sizes count, since torch promotes a scalar, and picks some kernels by size."""
    parts: list[Any] = []
    for value in values:
        kind = type(value)
        if kind in _PLAIN_TENSORS and not value.is_nested:
            parts += value.dtype, value.shape, value.device, value.layout
        elif kind in _CONSTANTS:
            parts += kind, value
        elif kind in _SEQUENCES:
            parts += kind, _describe(value)
        else:
            raise _NoKey
    return tuple(parts)


def _is_watched() -> bool:
    """A dispatch mode may accept the call. Checkpointing counts the tensors that a refused attempt saves."""
    if torch._C._len_torch_dispatch_stack() or torch._C._is_tracing():
        return True
    return torch.is_grad_enabled() and (_saved_tensor_hooks is None or _saved_tensor_hooks(True) is not None)
