"""Tests whether a cast to a narrower float destroys what a tensor says, as opposed to rounding it.

Each test is made of tensor operators on a sample, so it takes little memory and can also be part of a graph.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from dtype_autofix.context import tracers
from dtype_autofix.core.events import dtype_name
from dtype_autofix.core.tensors import in_pieces
from dtype_autofix.numerics import casting, values

_SAMPLE_SIZE, _FEWEST_ROWS = 2**14, 64
_MANY_VALUES = 5
"""Fewer may be close by chance, as two timesteps are."""
_MOST_ROUNDING, _MOST_ROUNDING_IN_A_NORM = 0.1, 0.5
"""The RMS of the rounding error, over the standard deviation of the values."""
_FEWEST_WHOLE_NUMBERS_LEFT = 0.75
"""The share of large times or ids that has to stay apart in float32, however wide their range is."""
_FLOAT64_NOISE = 32 * torch.finfo(torch.float64).eps
"""Values that are closer than this, such as the sums of probabilities, are meant to be one."""
_OFFSET_FIRST = "subtract an offset, such as the first value, before you cast."


class Norm(NamedTuple):
    """How a norm is about to scale the tensor, and with it the rounding error."""

    dims: tuple[int, ...]
    eps: float
    groups: int = 0
    """For a group norm, whose `dims` are those once the channels have been split into groups."""
    running_variance: Tensor | None = None
    is_by_feature: bool = False
    """Each channel is scaled over the whole batch."""


class Loss(NamedTuple):
    has_happened: Tensor
    reason: str
    by_hand: str


def losses(tensor: Tensor, dtype: torch.dtype, norm: Norm | None) -> Iterator[Loss]:
    """The ways in which values can merge. Where the tensor can be read, those that cannot apply are passed over."""
    if tensor.dtype is torch.float64:
        reason = "different values would become one in float32, as Unix times and long ids do."
        yield Loss(_merges_in_float32(tensor), reason, _OFFSET_FIRST)
    if dtype in casting.HALVES and values.read(are_whole := _are_whole(sampled := _sample(tensor))) is not False:
        reason = f"these whole numbers, such as positions or ids, would merge in {dtype_name(dtype)}."
        by_hand = "keep them in float32 or as integers, or subtract an offset before you cast."
        yield Loss(are_whole & _merges(sampled.reshape(1, -1), dtype).any(), reason, by_hand)
    if norm:
        reason = (
            f"the values are too close together for {dtype_name(dtype)}, and the norm would magnify their rounding."
        )
        yield Loss(
            _is_magnified(tensor, dtype, norm), reason, f"keep this norm in the input's dtype, or {_OFFSET_FIRST}"
        )


def vanishing(tensor: Tensor, dtype: torch.dtype) -> Loss:
    largest = largest_magnitude(tensor)
    reason = f"every value would become 0 in {dtype_name(dtype)}."
    return Loss((largest != 0) & (largest.to(dtype) == 0), reason, "scale the values up before you cast.")


def has_varied_fractions(tensor: Tensor) -> Tensor:
    """True of activations. Zeros, constants and small whole numbers say nothing about the next batch."""
    sampled = _sample(tensor)
    return ~_are_whole(sampled) & (_count_distinct(sampled.reshape(1, -1)) >= _MANY_VALUES).all()


def largest_magnitude(tensor: Tensor) -> Tensor:
    """Unlike `abs().max()`, it makes no copy."""
    return torch.maximum(tensor.amax(), -tensor.amin())


def _merges_in_float32(tensor: Tensor) -> Tensor:
    """Large values are judged by column, along any dimension. Small ones may be nearly constant, as in a sinusoid."""
    row = _sample(tensor).reshape(1, -1)
    highest = tensor.amax().float()
    verdicts = [(highest == tensor.amin().float()) & (highest != 0) & _merges(row, torch.float32).any()]
    if values.read(largest_magnitude(tensor) <= casting.LAST_WHOLE_FLOAT32) is not True:
        columns = (_sample(tensor, keep=dim).movedim(dim, 0) for dim in range(tensor.dim() if tensor.dim() > 1 else 0))
        for rows in (row, *columns):
            for (piece,) in in_pieces([rows], dim=0) if values.can_be_read(rows) else [[rows]]:
                is_large = (piece := piece.flatten(1)).abs().nan_to_num(0, 0).amax(1) > casting.LAST_WHOLE_FLOAT32
                verdicts.append((is_large & (_merges(piece, torch.float32) | _many_ids_merge(piece))).any())
    return torch.stack(verdicts).any()


def _many_ids_merge(rows: Tensor) -> Tensor:
    distinct, are_whole = _count_distinct(rows), ~(rows.frac().abs() > 0).any(1)
    many_merge = _count_distinct(rows.float()) < _FEWEST_WHOLE_NUMBERS_LEFT * distinct
    return are_whole & (distinct >= _MANY_VALUES) & many_merge


def _merges(rows: Tensor, dtype: torch.dtype) -> Tensor:
    """For each row, whether some of its many values become one, and the rounding is large beside their spread."""
    rounded, distinct = _rounded(rows, dtype), _count_distinct(rows)
    error, variance = _error_and_variance(rows, rounded, (1,))
    is_varied = (distinct >= _MANY_VALUES) & (variance > (_FLOAT64_NOISE * rows.nanmean(1)).square().nan_to_num(0, 0))
    return is_varied & (_count_distinct(rounded) < distinct) & (error > _MOST_ROUNDING**2 * variance)


def _is_magnified(tensor: Tensor, dtype: torch.dtype, norm: Norm) -> Tensor:
    """Tokens and patches are judged together, since some may be flat. A batch norm's features also count one by one."""
    tensor = tensor.unflatten(1, (norm.groups, -1)) if norm.groups else tensor
    sampled = _sample(tensor, keep=1 if norm.is_by_feature else None)
    error, variance = _error_and_variance(sampled, _rounded(sampled, dtype), norm.dims)
    if norm.running_variance is None:
        error = error * (sampled.amax(norm.dims) != sampled.amin(norm.dims))  # A flat row comes out as 0 either way.
    else:
        variance = norm.running_variance
    ratios, most = error / (variance + norm.eps), _MOST_ROUNDING_IN_A_NORM**2
    if not norm.is_by_feature:
        return ratios.nanmean() > most
    is_varied = _count_distinct(sampled.transpose(0, 1).flatten(1)) >= _MANY_VALUES
    return (ratios.nanmean() > most) | (is_varied & (ratios > most)).any()


def _rounded(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Inductor drops a cast to a half dtype that is cast back. It has to keep one whose bits are worked on."""
    narrow = tensor.to(dtype)
    if dtype in casting.HALVES and tracers.is_symbolic(tensor):
        narrow = (~~narrow.view(torch.int16)).view(dtype)
    return narrow.to(tensor.dtype)


def _error_and_variance(exact: Tensor, rounded: Tensor, dims: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    """The mean square of the rounding error and the variance, of the finite values."""
    exact = exact.masked_fill(exact.isinf(), torch.nan)
    return (rounded - exact).square().nanmean(dims), (exact - exact.nanmean(dims, keepdim=True)).square().nanmean(dims)


def _count_distinct(rows: Tensor) -> Tensor:
    ordered = rows.sort(1).values
    return (ordered[:, 1:] > ordered[:, :-1]).sum(1) + 1


def _are_whole(tensor: Tensor) -> Tensor:
    return ~(tensor.frac().abs() > 0).any()


def _sample(tensor: Tensor, keep: int | None = None) -> Tensor:
    """Evenly spaced slices, in float32 or wider. The dimension `keep` stays whole, as does one of symbolic size."""
    dims = [dim for dim, size in enumerate(tensor.shape) if dim != keep and type(size) is int]
    kept = tensor.size(keep) if keep is not None and type(tensor.size(keep)) is int else 1
    steps = [1] * tensor.dim()
    sizes = {dim: tensor.size(dim) for dim in dims}
    while math.prod(sizes.values()) > max(_SAMPLE_SIZE // kept, _FEWEST_ROWS):
        longest = max(sizes, key=sizes.__getitem__)
        # Where the rows are so many series of one length, a step that shares a factor with it would miss times.
        size = tensor.size(longest)
        steps[longest] = next(step for step in itertools.count(2 * steps[longest]) if math.gcd(step, size) == 1)
        sizes[longest] = math.ceil(size / steps[longest])
    sampled = tensor[tuple(slice(None, None, step) for step in steps)]
    return sampled.to(torch.promote_types(tensor.dtype, torch.float32))
