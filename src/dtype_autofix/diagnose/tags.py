"""What the checks remember about a tensor. It is kept under the address of its storage, so views need no work.

A weak reference keeps no memory of the storage alive, but does keep its address from being used again.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from dtype_autofix.diagnose.operators import Step

UNWRITTEN = "memory that nothing has been written to"
_FEWEST_BETWEEN_SWEEPS = 512

address_of = getattr(torch._C, "_storage_address", lambda tensor: tensor.untyped_storage()._cdata)
_tables: list[Table] = []
_storages: dict[int, StorageWeakRef] = {}
_next_sweep = _FEWEST_BETWEEN_SWEEPS


class Table:
    def __init__(self) -> None:
        self.entries: dict[int, Any] = {}
        _tables.append(self)

    def get(self, tensor: Tensor) -> Any:
        return self.entries.get(address_of(tensor))

    def set(self, tensor: Tensor, value: Any) -> None:
        address = address_of(tensor)
        if value is None:
            self.entries.pop(address, None)
            return
        self.entries[address] = value
        if address not in _storages:
            _storages[address] = StorageWeakRef(tensor.untyped_storage())
            if len(_storages) > _next_sweep:
                forget_freed_storages()


def forget_freed_storages() -> None:
    global _next_sweep
    for address, reference in list(_storages.items()):
        if reference.expired():
            for table in _tables:
                table.entries.pop(address, None)
            _storages.pop(address, None)
    _next_sweep = 2 * len(_storages) + _FEWEST_BETWEEN_SWEEPS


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
