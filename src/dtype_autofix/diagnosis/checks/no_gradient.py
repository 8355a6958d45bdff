"""Finds weights that get no gradient, because autocast serves a cast that it made under no_grad. Old torch does."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from dtype_autofix.core.events import dtype_name
from dtype_autofix.diagnosis.checks.base import Check, Result
from dtype_autofix.diagnosis.operators import Operator, OperatorCall
from dtype_autofix.numerics import casting
from dtype_autofix.recording.findings import NoGradient
from dtype_autofix.recording.records import Location
from dtype_autofix.source import stack

_CASTS_BY_HAND = frozenset(["to", "half", "bfloat16", "type", "type_as"])


class CastWithoutGraph(NamedTuple):
    """The tag of a cast of a weight that autocast has made under no_grad."""

    location: Location


class NoGradientCheck(Check):
    follows_tags = True

    def applies_to(self, operator: Operator, dtype: torch.dtype) -> bool:
        return operator.name == "to_copy" and dtype in casting.HALVES

    def after_op(self, call: OperatorCall, result: Result) -> None:
        if not torch.is_grad_enabled():
            if self.applies_to(call.operator, result.tensor.dtype) and _is_cached_by_autocast(call.inputs[0]):
                result.notes.tag = CastWithoutGraph(self.state.location_of(call))
            return
        for tensor, tag in zip(call.inputs, call.tags):
            if type(tag) is CastWithoutGraph and not tensor.requires_grad:
                location = self.state.location_of(call)._replace(layer=tag.location.layer)
                self.state.report(NoGradient(location, call.operator.name, dtype_name(tensor.dtype), tag.location.site))


def _is_cached_by_autocast(weight: Tensor) -> bool:
    if not (weight.requires_grad and weight.is_leaf and weight.dtype is torch.float32) or weight._is_view():
        return False
    return torch.is_autocast_cache_enabled() and _CASTS_BY_HAND.isdisjoint(stack.nearest_outside().f_code.co_names)
