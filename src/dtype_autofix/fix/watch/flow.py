"""The graph of values. A value stands for all the tensors of one dtype that one place makes, so steps add nothing."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from dtype_autofix.edits.edit import Edit
from dtype_autofix.fix.watch import records
from dtype_autofix.fix.watch.places import Place


class Offer(NamedTuple):
    """An edit that would give a value another dtype."""

    dtype: torch.dtype
    edit: Edit
    model: str = ""
    """The class of the model that the edit reads the dtype from, which has to be the one that has the fault."""
    is_generic: bool = False
    """Whether it is in a helper that gives back its argument's dtype, and so may have other callers."""


class Value:
    def __init__(self, name: str, dtype: torch.dtype) -> None:
        self.name, self.dtype = name, dtype
        self.targets: set[torch.dtype] = set()
        """The dtypes that an edit, here or earlier, could give it."""
        self.ruled_out: set[torch.dtype] = set()
        self.parents: set[Value | None] = set()
        self.has_an_edit = False
        self.is_diluted = False
        """Whether it is float64 only because a stray has met a narrower model, and so has no precision to lose."""
        self.is_an_alias = False
        """Whether its tensors share their memory, which a cast would end."""

    def open_targets(self) -> set[torch.dtype]:
        return self.targets - self.ruled_out

    def rule_out(self, targets: Iterable[torch.dtype]) -> None:
        """Some use needs the dtype that it has."""
        for target in set(targets) - self.ruled_out:
            self.ruled_out.add(target)
            records.write("ruled out", value=self.name, dtype=target)


_values: dict[tuple[Place, str, torch.dtype], Value] = {}
_tags = WeakIdKeyDictionary()


def is_followed(tensor: Any) -> bool:
    """A weight is not, since no edit may change a model's dtype."""
    return type(tensor) is Tensor and tensor.layout is torch.strided and not tensor.is_nested


def of(tensor: Tensor) -> Value | None:
    value = _tags.get(tensor)
    return value if value and value.dtype is tensor.dtype else None


def tag(tensor: Tensor, value: Value | None) -> None:
    if value and value.targets:
        _tags[tensor] = value
    else:
        _tags.pop(tensor, None)


def made(
    place: Place, slot: str, dtype: torch.dtype, parents: Sequence[Value | None], offers: Callable[[], Iterable[Offer]]
) -> Value:
    """A parent is None where no edit can reach it. `offers` is asked once."""
    if not (value := _values.get((place, slot, dtype))):
        value = _values[place, slot, dtype] = Value(json.dumps([*place, slot, str(dtype)]), dtype)
        for offer in offers():
            value.targets.add(offer.dtype)
            value.has_an_edit = True
            edit = offer.edit._replace(file=os.path.abspath(offer.edit.file))
            records.write("offer", value=value.name, **offer._replace(edit=edit)._asdict())
    for parent in parents or [None]:
        if parent:
            value.targets |= parent.open_targets()
            value.is_diluted |= parent.is_diluted
        if parent not in value.parents:
            value.parents.add(parent)
            records.write("parent", value=value.name, parent=parent and parent.name)
    if value.targets:
        records.count(value.name)
    return value
