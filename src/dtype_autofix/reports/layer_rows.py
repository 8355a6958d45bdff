"""The report's row for each layer, merged over all processes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from dtype_autofix.recording.findings import LayerOutputs
from dtype_autofix.recording.records import SharedPaths
from dtype_autofix.recording.sinks import Records

FLOAT16_LIMIT = 65504.0
_MOST_NAMED = 3


@dataclass(frozen=True)
class LayerRow:
    layer: str
    dtype: str
    largest: float | None
    """The largest finite magnitude that it has returned, without masks. With shadows it is that in float32."""
    drift: float | None
    """The worst of its calls. None without shadows."""
    is_finite: bool
    """Whether the program's own values were all finite."""

    @property
    def is_too_large_for_float16(self) -> bool:
        return "float" in self.dtype and (self.largest or 0) > FLOAT16_LIMIT


def merged(records: Records) -> list[LayerRow]:
    shared = {path for each in records.of_type(SharedPaths) for path in each.paths}
    by_name: defaultdict[str, list[LayerOutputs]] = defaultdict(list)
    for each in sorted(records.of_type(LayerOutputs), key=lambda each: each.first_time):
        by_name[each.name_with_model if each.name in shared else each.name].append(each)
    for name, rows in by_name.items():  # A layer may return ids in one call, and floats in another.
        by_name[name] = [each for each in rows if "float" in each.dtype] or rows
    return [
        LayerRow(
            name,
            rows[0].dtype,
            max((each.largest for each in rows if each.largest >= 0), default=None),
            max((each.drift for each in rows if each.drift >= 0), default=None),
            all(each.is_finite for each in rows),
        )
        for name, rows in by_name.items()
    ]


def line_on_float16(layers: Sequence[LayerRow]) -> str:
    """The summary's line on the layers that float16 could not hold, or "" if there are none."""
    if not (too_large := [each for each in layers if each.is_too_large_for_float16]):
        return ""
    # A dropout, and the block around a layer, only hand its values on.
    leaves = [each for each in too_large if not any(other.layer.startswith(f"{each.layer}.") for other in too_large)]
    sources = list({each.largest: each for each in reversed(leaves)}.values())
    chosen = sorted(sources, key=too_large.index)[:_MOST_NAMED]
    named = ", ".join(f"{each.layer} ({size_in_words(each.largest)})" for each in chosen)
    more = f" and {len(too_large) - len(chosen)} more" if too_large[len(chosen) :] else ""
    count = f"{len(too_large)} layers" if too_large[1:] else "1 layer"
    return f"float16, whose limit is {FLOAT16_LIMIT:,.0f}, could not hold the output of {count}: {named}{more}."


def size_in_words(size: float | None) -> str:
    return "-" if size is None else f"{size:,.0f}" if 1000 <= size < 1e9 else f"{size:.3g}"
