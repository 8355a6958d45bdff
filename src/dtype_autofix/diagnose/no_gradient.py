"""Finds weights that get no gradient, because autocast serves a cast that it made under no_grad. Old torch does."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from dtype_autofix.diagnose import findings, places, tags
from dtype_autofix.diagnose.operators import Step
from dtype_autofix.numerics import casting

_CASTS_BY_HAND = frozenset(["to", "half", "bfloat16", "type", "type_as"])
_BY_HAND = "call torch.clear_autocast_cache() after the no_grad forward, or give each forward its own autocast block."


class CastWithoutGraph(NamedTuple):
    place: places.Place


def look(step: Step, output: Tensor) -> None:
    if not torch.is_grad_enabled():
        if step.operator.name == "to_copy" and output.dtype in casting.HALVES and _is_cached(step.inputs[0]):
            tags.put(output, CastWithoutGraph(places.here()))
        return
    for tensor, tag in zip(step.inputs, step.tags):
        if type(tag) is CastWithoutGraph and not tensor.requires_grad:
            message = f"weights get no gradient, because autocast kept its casts from the no_grad at {tag.place.site}."
            finding = findings.Finding("no_gradient", step.operator.name, tensor.dtype, message, _BY_HAND)
            findings.tell(finding, places.here()._replace(layer=tag.place.layer))


def _is_cached(weight: Tensor) -> bool:
    if not (weight.requires_grad and weight.is_leaf and weight.dtype is torch.float32) or weight._is_view():
        return False
    return torch.is_autocast_cache_enabled() and _CASTS_BY_HAND.isdisjoint(places.calling_frame().f_code.co_names)
