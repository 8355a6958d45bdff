"""Follows the origins of a batch's dtypes through a DataLoader, whose workers are other processes."""

from __future__ import annotations

import dis
from typing import Any, NamedTuple

from torch import Tensor
from torch.utils.data import dataloader, get_worker_info
from torch.utils.data._utils import fetch

from dtype_autofix.core.callsites import CallSite, site_at
from dtype_autofix.diagnosis.notes import Origin
from dtype_autofix.diagnosis.plain_tensors import named_tensors_in
from dtype_autofix.diagnosis.state import SharedState, is_collating
from dtype_autofix.intercept.calls import AFTER, Call
from dtype_autofix.recording.findings import FROM_A_DATASET
from dtype_autofix.recording.records import Location

FETCHERS = fetch._MapDatasetFetcher, fetch._IterableDatasetFetcher
_MOST_ITEMS = 64
_Field = tuple[str, int, str]
"""A data set's class, the position of a tensor in its batches, and that tensor's dtype."""


class BatchOrigin(NamedTuple):
    """The record in which a worker hands an origin to the main process."""

    field: _Field
    location: Location
    operator: str


class BatchOrigins:
    def __init__(self, state: SharedState) -> None:
        self._state = state
        self._sent: set[_Field] = set()
        self._received: dict[_Field, BatchOrigin | None] = {}
        for fetcher in FETCHERS:
            state.session.add(fetcher, "fetch", AFTER, self._after_fetching)
        state.session.add(dataloader._BaseDataLoaderIter, "__next__", AFTER, self._after_receiving)

    def _after_fetching(self, call: Call) -> None:
        kind = _class_of(call.args[0].dataset)
        for field, tensor in _fields_of(kind, call.result):
            origin = self._state.origin_of(tensor)
            if origin and is_collating(origin.location) and (site := _last_line_of(kind)):
                origin = self._state.notes.notes_for(tensor).origin = Origin(
                    tensor.dtype, Location(site), FROM_A_DATASET
                )
            if origin and get_worker_info() and field not in self._sent:
                self._sent.add(field)
                self._state.folder.append(BatchOrigin(field, origin.location, origin.operator))

    def _after_receiving(self, call: Call) -> None:
        if not call.args[0]._num_workers:
            return
        for field, tensor in _fields_of(_class_of(call.args[0]._dataset), call.result):
            if field not in self._received:
                sent = {each.field: each for each in self._state.folder.read().of_type(BatchOrigin)}
                self._received.update({field: None, **sent})
            if received := self._received[field]:
                self._state.notes.notes_for(tensor).origin = Origin(tensor.dtype, received.location, received.operator)


def _fields_of(kind: type, batch: Any) -> list[tuple[_Field, Tensor]]:
    tensors = (tensor for _, tensor in named_tensors_in(batch, _MOST_ITEMS))
    return [((kind.__qualname__, position, str(each.dtype)), each) for position, each in enumerate(tensors)]


def _class_of(dataset: Any) -> type:
    if type(dataset).__name__ == "Subset":
        return _class_of(dataset.dataset)
    kinds = set(map(_class_of, dataset.datasets)) if type(dataset).__name__ == "ConcatDataset" else set()
    return kinds.pop() if len(kinds) == 1 else type(dataset)


def _last_line_of(kind: Any) -> CallSite | None:
    """torch does not see where an array was made, so the last line of the data set's method stands for that."""
    code = getattr(getattr(kind, "__iter__", None) or getattr(kind, "__getitem__", None), "__code__", None)
    if code is None or "site-packages" in code.co_filename:
        return None
    return site_at(code.co_filename, max(line or 0 for _, line in dis.findlinestarts(code)))
