"""Finds the copies that a program has made of its weights, such as an EMA, so that they become float32 too.

In the program corrected by hand they are copies of float32 weights. In half precision an average would never move.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from typing import Any

import torch
from torch import Tensor, nn

_VALUES_TO_COMPARE = 256
_MOST_DISTANCE = 0.1
"""Beside the size of the weight. An average may lag behind by now."""


def find(weights: list[nn.Parameter], candidates: list[Tensor], objects: list[Any]) -> list[Tensor]:
    """Return those of `candidates` that are copies. `objects` are all that are alive."""
    wanted = Counter(map(_kind, weights))
    alike = {id(each): each for each in candidates if _kind(each) in wanted and each.grad_fn is None}
    if wanted - Counter(map(_kind, alike.values())):
        return []
    copies, own = _close_to(weights, list(alike.values())), set(map(id, weights))
    # Zeros and ones cannot be told by their values, so they count where they are kept beside a copy.
    groups = [members for each in objects if copies and not copies.isdisjoint(members := _members_of(each))]
    found = copies.union(*(members for members in groups if own.isdisjoint(members)))
    return [each for key, each in alike.items() if key in found]


def _kind(tensor: Tensor) -> tuple[torch.Size, torch.dtype]:
    return tensor.shape, tensor.dtype


def _close_to(weights: list[nn.Parameter], candidates: list[Tensor]) -> set[int]:
    samples = defaultdict(list)
    for weight in weights:
        if len((sample := _sample(weight)).unique()) > 1:
            samples[_kind(weight)].append(sample)
    tables = {kind: torch.stack(rows) for kind, rows in samples.items()}
    return {
        id(each)
        for each in candidates
        if (table := tables.get(_kind(each))) is not None
        and ((table - _sample(each)).norm(dim=1) <= _MOST_DISTANCE * table.norm(dim=1)).any()
    }


def _sample(tensor: Tensor) -> Tensor:
    return tensor.detach().flatten()[:: tensor.numel() // _VALUES_TO_COMPARE | 1].float().cpu()


def _members_of(container: Any) -> list[int]:
    if issubclass(type(container), nn.Module) and {"_parameters", "_modules"} <= vars(container).keys():
        return list(map(id, nn.Module.parameters(container)))
    if issubclass(type(container), dict):
        return list(map(id, dict.values(container)))
    return list(map(id, container)) if type(container) in (list, tuple) else []
