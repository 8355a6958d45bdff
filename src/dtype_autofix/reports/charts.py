"""Lays out the page's charts: a value for each layer, on a log scale. The template draws them."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from dtype_autofix.reports.layer_rows import FLOAT16_LIMIT, LayerRow, size_in_words

WIDTH, LEFT, RIGHT, TOP, BOTTOM = 920, 82, 905, 30, 240
_MOST_DECADES, _MOST_TICKS = 10, 8
_WIDTH_OF_A_LETTER = 6.3
_A_JUMP = 3
_UP_TO_A_NUMBER = re.compile(r"(.*?\.)?\d+\b")


class Point(NamedTuple):
    x: float
    y: float
    layer: str
    value: str
    is_over: bool


class Chart(NamedTuple):
    points: list[Point]
    line_y: float
    """That of the limit."""
    y_ticks: list[tuple[float, str]]
    x_ticks: list[tuple[float, str]]
    not_finite: list[tuple[float, str]]
    """The place and the name of each layer that has returned inf or NaN."""
    marked: Point | None
    radius: float


def of_sizes(layers: Sequence[LayerRow]) -> Chart | None:
    values = [each.largest if "float" in each.dtype else None for each in layers]
    first_over = next((index for index, each in enumerate(layers) if each.is_too_large_for_float16), None)
    marked = (
        max(range(len(layers)), key=lambda index: values[index] or 0, default=None)
        if first_over is None
        else first_over
    )
    return _chart(layers, values, FLOAT16_LIMIT, size_in_words, marked)


def of_drifts(layers: Sequence[LayerRow], threshold: float) -> Chart | None:
    """It marks the layer whose drift is the most above that of all before it."""
    values = [each.drift for each in layers]
    worst_before = itertools.accumulate((each or 0 for each in values), max, initial=0.0)
    jumps = {
        index: value / max(before, 1e-3)
        for index, (value, before) in enumerate(zip(values, worst_before))
        if value and before
    }
    marked = max(jumps, key=jumps.__getitem__, default=None)
    is_a_jump = marked is not None and jumps[marked] >= _A_JUMP
    return _chart(layers, values, threshold, percent, marked if is_a_jump else None)


def percent(share: float | None) -> str:
    return "-" if share is None else f"{share:,.0%}" if share >= 1 else f"{float(f'{100 * share:.2g}'):g}%"


def _chart(
    layers: Sequence[LayerRow],
    values: list[float | None],
    limit: float,
    in_words: Callable[[float], str],
    marked: int | None,
) -> Chart | None:
    shown = {index: value for index, value in enumerate(values) if value}
    if not shown and all(each.is_finite for each in layers):
        return None
    highest = math.ceil(math.log10(max(limit, *shown.values(), 0)) + 0.2)
    lowest = math.floor(math.log10(min([limit / 10, *shown.values()])))
    lowest = max(lowest, math.floor(math.log10(limit)) - _MOST_DECADES)

    def x_of(index: int) -> float:
        return round(LEFT + (index + 0.5) / len(layers) * (RIGHT - LEFT), 1)

    def y_of(power: float) -> float:
        return round(BOTTOM - (max(power, lowest) - lowest) / (highest - lowest) * (BOTTOM - TOP), 1)

    points = {
        index: Point(x_of(index), y_of(math.log10(value)), layers[index].layer, in_words(value), value > limit)
        for index, value in shown.items()
    }
    powers = range(lowest, min(highest, 308) + 1, math.ceil((highest - lowest) / _MOST_TICKS))
    return Chart(
        list(points.values()),
        y_of(math.log10(limit)),
        [(y_of(power), in_words(10.0**power)) for power in powers],
        _spread_out([(x_of(index), name) for index, name in _starts_of_blocks(layers)]),
        [(x_of(index), each.layer) for index, each in enumerate(layers) if not each.is_finite],
        None if marked is None else points.get(marked),
        4 if len(layers) < 60 else 2.6 if len(layers) < 500 else 1.7,
    )


def _starts_of_blocks(layers: Sequence[LayerRow]) -> list[tuple[int, str]]:
    """Where each numbered block begins, such as `encoder.block.3`. A model with few of those has each layer named."""
    starts: dict[str, int] = {}
    for index, each in enumerate(layers):
        if block := _UP_TO_A_NUMBER.match(each.layer):
            starts.setdefault(block[0], index)
    is_enough = len(starts) > 1 and len(layers) > _MOST_TICKS
    return (
        [(index, name) for name, index in starts.items()]
        if is_enough
        else [(index, each.layer) for index, each in enumerate(layers)]
    )


def _spread_out(ticks: list[tuple[float, str]]) -> list[tuple[float, str]]:
    """Leave out the labels that would overlap."""
    kept, free_from = [], 0.0
    for x, name in ticks:
        label = name if len(name) <= 24 else f"…{name[-23:]}"
        half = len(label) * _WIDTH_OF_A_LETTER / 2
        if x - half >= free_from and x + half <= WIDTH:
            kept.append((x, label))
            free_from = x + half + 14
    return kept
