"""What the checks remember about a tensor. It is kept under the address of its storage, which keeps nothing alive.

Views share a storage, and so need no work. An address is used again once its storage is freed, so each new result
clears what was known of it.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from dtype_autofix.diagnose.operators import Step

UNWRITTEN = "memory that nothing has been written to"
_MOST_ENTRIES = 2**15

address_of = getattr(torch._C, "_storage_address", lambda tensor: tensor.untyped_storage()._cdata)


class Table:
    """It forgets the entries that have not been used for longest, so that it does not grow with the run."""

    def __init__(self) -> None:
        self._recent: dict[int, Any] = {}
        self._older: dict[int, Any] = {}

    def get(self, tensor: Tensor) -> Any:
        value = self._recent.get(address := address_of(tensor))
        if value is None and address in self._older:
            self.set(tensor, value := self._older.get(address))
        return value

    def set(self, tensor: Tensor, value: Any) -> None:
        self._older.pop(address := address_of(tensor), None)
        if value is None:
            self._recent.pop(address, None)
            return
        self._recent[address] = value
        if len(self._recent) > _MOST_ENTRIES:
            self._recent, self._older = {}, self._recent


_tags = Table()
get, put = _tags.get, _tags.set


def begin_output(step: Step, output: Tensor) -> None:
    """Reads the tags of the operands into the step, and clears that of the result."""
    step.tags = step.tags or list(map(_tags.get, step.inputs))
    is_part_of_more = step.operator.is_in_place and output.numel() * output.element_size() < _size_of(output)
    if "empty" in step.operator.name:
        put(output, UNWRITTEN)
    elif not is_part_of_more or step.tags[0] is UNWRITTEN:
        put(output, None)


def _size_of(tensor: Tensor) -> int:
    return tensor.untyped_storage().nbytes()


def first(step: Step, kind: type) -> Any:
    for tag in step.tags:
        if type(tag) is kind:
            return tag
    return None
