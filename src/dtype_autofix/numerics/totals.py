"""Repairs a write that adds to a narrower total, unless the total would round its terms away or wrap around.

The source is cast as it would be by hand. Before that, the write is tried on a sample of the total, beside the same
write in a wide dtype. The wide sum is kept for the next write, so an error that builds up over many calls shows too.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from dtype_autofix.context import tracers
from dtype_autofix.core.events import Repair, dtype_name
from dtype_autofix.intercept.calls import Call, Decline, Function, Plan
from dtype_autofix.intercept.guard import is_out_of_memory
from dtype_autofix.numerics import casting, operands, values

_SAMPLE_SIZE, _FEWEST_COLUMNS = 2**14, 8
_FEWEST_COLUMNS_ON_A_GPU = 128
"""There `index_put_` adds in float32 if a row fits into one warp, so a narrower sample would hide the rounding."""
_MOST_ERROR, _MOST_ERROR_IN_A_CELL = 0.015, 0.1
_MOST_LOST_CALLS = 16
"""Merging an adapter may lose most of its change once, as it does by hand. A sum that keeps doing so has stalled."""
_MOST_TOTALS = 4096


class _Sums(NamedTuple):
    """The sampled cells of one total, after a write."""

    narrow: Tensor
    wide: Tensor
    squares: Tensor
    """The sum of the squared terms. Its root is the size to expect of a sum whose terms cancel."""
    lost_calls: int = 0


_sums_by_total: dict[tuple[StorageWeakRef, int], _Sums] = {}


def plan(repair: Repair, call: Call, casts: Mapping[Any, Function], free_dims: Mapping[int, list[Any]]) -> Plan:
    """`casts` has every operand that holds terms.

    Along each of `free_dims`, counted from the end, the total's cells are summed apart. It lists the places of the
    operands that have that dimension too.
    """
    total, mended = values.readable(operands.first_of(call)), call.with_casts(casts)
    with contextlib.nullcontext() if tracers.is_symbolic(total) else values.unobserved(), torch.no_grad():
        trial = _sampled(call, free_dims)
        if total.is_floating_point():
            sums, is_wrong = _try_floats(trial, list(casts), _sums_by_total.get(_identity(total)))  # type: ignore[arg-type]
            what, wide = "round away too much of what is added to it", "float32"
        else:
            narrow, exact = (_run(trial, list(casts), dtype) for dtype in (total.dtype, torch.int64))
            sums, is_wrong, what, wide = None, (narrow != exact).any(), "wrap around", "int64"
    reason = f"the total is {dtype_name(total.dtype)}, and would {what}."
    by_hand = (
        f"create the total in {'float64' if total.dtype is torch.float32 else wide}, and cast it once it is complete."
    )
    place = next(iter(casts))
    mended = mended.replace({place: values.require(~is_wrong, mended.get(place), reason, by_hand)})
    return Plan([repair], call=mended, finish=functools.partial(_remember, sums))


def _try_floats(trial: Call, terms: list[Any], earlier: _Sums | None) -> tuple[_Sums, Tensor]:
    start = operands.first_of(trial)
    wide_dtype = functools.reduce(torch.promote_types, (trial.get(place).dtype for place in terms), torch.float32)
    exact, squares = start.to(wide_dtype), start.to(wide_dtype).square()
    if earlier and earlier.narrow.shape == start.shape:
        is_untouched = earlier.narrow == start  # The program may have reset or scaled a cell since the last write.
        exact, squares = (
            torch.where(is_untouched, earlier.wide, exact),
            torch.where(is_untouched, earlier.squares, squares),
        )
    narrow, wide = _run(trial, terms, start.dtype), _run(trial, terms, wide_dtype, exact)
    squared = {place: trial.get(place).to(wide_dtype).square() for place in terms}
    squared.update({name: trial.kwargs[name] ** 2 for name in ("alpha", "beta") if name in trial.kwargs})
    squares = _run(trial.replace(squared), terms, wide_dtype, squares)

    is_changed = (wide != exact) & wide.isfinite()
    error, size, change, lost = (
        torch.where(is_changed, each, 0)
        for each in (
            narrow - wide,
            torch.maximum(wide.abs(), squares.sqrt()),
            wide - exact,
            narrow - wide + exact - start,
        )
    )
    loses_most = lost.norm() > change.norm() / 2
    # A graph cannot count its runs, so there one such call is too many.
    counted = values.read(loses_most)
    lost_calls = _MOST_LOST_CALLS if counted is None else counted + (earlier.lost_calls if earlier else 0)
    is_wrong = (
        (error.norm() > _MOST_ERROR * size.norm())
        | (error.abs() > _MOST_ERROR_IN_A_CELL * (size + torch.finfo(start.dtype).tiny)).any()
        | (loses_most & (lost_calls >= _MOST_LOST_CALLS))
    )
    return _Sums(narrow, wide, squares, lost_calls), is_wrong


def _run(trial: Call, terms: list[Any], dtype: torch.dtype, start: Tensor | None = None) -> Tensor:
    """Make the write on a copy of the total, with the total and the terms in this dtype."""
    start = operands.first_of(trial) if start is None else start
    given = {place: trial.get(place).to(dtype) for place in terms}
    try:
        return trial.replace({**given, _place_of_the_total(trial): start.to(dtype, copy=True)}).run()
    except (RuntimeError, IndexError) as error:
        if is_out_of_memory(error):
            raise
        raise Decline(f"with its dtypes mended, the call still fails: {str(error).splitlines()[0]}") from None


def _sampled(call: Call, free_dims: Mapping[int, list[Any]]) -> Call:
    """The same write on evenly spaced slices of its operands."""
    call = call._replace(kwargs={name: value for name, value in call.kwargs.items() if name != "out"})
    if casting.is_plain(index := call.get("index")) and index.dtype in casting.IDS:  # It may be a second fault.
        call = call.replace(index=index.long())
    for dim, places in free_dims.items():
        sliced = {place: call.get(place) for place in (_place_of_the_total(call), *places)}
        sliced = {place: each for place, each in sliced.items() if each.dim() >= -dim}
        sizes = [each.numel() for each in sliced.values()]
        if all(type(size) is int for size in sizes):
            # In few and odd steps, so that calls of about one size sample the same cells.
            total = operands.first_of(call)
            fewest = _FEWEST_COLUMNS_ON_A_GPU if total.is_cuda else _FEWEST_COLUMNS
            step = min(1 << (max(sizes) // _SAMPLE_SIZE).bit_length(), total.size(dim) // fewest)
            slices = (..., slice(None, None, step | 1), *[slice(None)] * (-dim - 1))
            call = call.replace({place: each[slices] for place, each in sliced.items()})
    return call


def _place_of_the_total(call: Call) -> int | str:
    return 0 if call.args else "input"


def _identity(total: Tensor) -> tuple[StorageWeakRef, int] | None:
    """By its memory, since `weight.data` is a new object each time. None where it has none."""
    if not values.can_be_read(total) or torch._C._functorch.is_functorch_wrapped_tensor(total):
        return None
    return StorageWeakRef(total.untyped_storage()), total.storage_offset()


def _remember(sums: _Sums | None, result: Tensor) -> Tensor:
    """By the result, so that `total = total.index_add(...)` is followed too."""
    if sums and (identity := _identity(result)):
        for number, each in enumerate(reversed(list(_sums_by_total))):
            if each[0].expired() or number >= _MOST_TOTALS:
                _sums_by_total.pop(each, None)
        _sums_by_total[identity] = sums
    return result
