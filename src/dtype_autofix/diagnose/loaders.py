"""Follows the origins of a batch's dtypes through a DataLoader, whose workers are other processes."""

from __future__ import annotations

import contextlib
import dis
import functools
import json
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.utils.data import dataloader, get_worker_info
from torch.utils.data._utils import fetch

from dtype_autofix.core import callsites, registry
from dtype_autofix.diagnose import origins, places
from dtype_autofix.intercept import targets
from dtype_autofix.intercept.calls import AFTER, Call

_MOST_FIELDS = 64


def watch() -> None:
    for fetcher in fetch._MapDatasetFetcher, fetch._IterableDatasetFetcher:
        targets.add_internal_hook(fetcher, "fetch", AFTER, _note_origins)
    targets.add_internal_hook(dataloader._BaseDataLoaderIter, "__next__", AFTER, _restore_origins)


def _fields(batch: Any) -> Iterator[Tensor]:
    if isinstance(batch, Tensor):
        yield batch
    elif isinstance(batch, (Mapping, list, tuple)):
        for item in list(batch.values() if isinstance(batch, Mapping) else batch)[:_MOST_FIELDS]:
            yield from _fields(item)


def _kind_of(dataset: Any) -> type:
    if type(dataset).__name__ == "Subset":
        return _kind_of(dataset.dataset)
    kinds = set(map(_kind_of, dataset.datasets)) if type(dataset).__name__ == "ConcatDataset" else set()
    return kinds.pop() if len(kinds) == 1 else type(dataset)


def _note_origins(call: Call) -> None:
    kind = _kind_of(call.args[0].dataset)
    for number, tensor in enumerate(_fields(call.result)):
        origin = origins.of(tensor)
        if origin and origin.place.caller is places.COLLATE and (site := _return_of(kind)):
            how = "in what the data set returns, from NumPy or from Python's numbers"
            origins.table.set(tensor, origin := origins.Origin(tensor.dtype, places.Place(site, ""), how))
        if origin and get_worker_info():
            _write(_file_for(kind, number, tensor), json.dumps([*origin.place.site, origin.how]))


def _return_of(kind: Any) -> callsites.CallSite | None:
    """torch does not see where an array was made, so the last line of the data set's method stands for that."""
    code = getattr(getattr(kind, "__iter__", None) or getattr(kind, "__getitem__", None), "__code__", None)
    if code is None or "site-packages" in code.co_filename:
        return None
    return callsites.site_at(code.co_filename, max(line or 0 for _, line in dis.findlinestarts(code)))


def _file_for(kind: type, number: int, tensor: Tensor) -> str:
    name = zlib.crc32(f"{kind.__qualname__} {number} {tensor.dtype}".encode())
    return f"{registry.current_settings().findings_file}.{name}"


@functools.lru_cache(maxsize=1024)
def _write(file: str, text: str) -> None:
    with contextlib.suppress(OSError):
        Path(file).write_text(text)


def _restore_origins(call: Call) -> None:
    if call.args[0]._num_workers:
        kind = _kind_of(call.args[0]._dataset)
        for number, tensor in enumerate(_fields(call.result)):
            with contextlib.suppress(OSError, ValueError):  # Another worker may be writing the file.
                file, line, how = json.loads(Path(_file_for(kind, number, tensor)).read_text())
                origins.table.set(
                    tensor, origins.Origin(tensor.dtype, places.Place(callsites.CallSite(file, line), ""), how)
                )
