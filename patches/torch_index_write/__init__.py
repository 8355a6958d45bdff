from types import ModuleType

from dtype_autofix.core.engine import Change
from dtype_autofix.core.registry import Advice, Patch, Releases
from dtype_autofix.core.wordings import FLOAT, INTEGER
from dtype_autofix.intercept.late import deferred
from dtype_autofix.intercept.rules import on_refusal, spellings

_FIX = f"{__name__}.fix"
# The destination comes first and the source last.
_WRITES = {
    "index_put": "input indices values",
    "__setitem__": "input indices values",
    "put": "input index source",
    "index_reduce": "input dim index source",
    "masked_scatter": "input mask source",
    "index_add": "input dim index source",
    "index_copy": "input dim index source",
    "scatter": "input dim index src",
    "scatter_add": "input dim index src",
    "scatter_reduce": "input dim index src",
}


def _changes(torch: ModuleType) -> list[Change]:
    table = {path: names for name, names in _WRITES.items() for path in spellings(torch, name)}
    return [*on_refusal(torch, table, deferred(_FIX, "cast_source"), spares_fallbacks=True)]


PATCH = Patch(
    summary="Casts the source of an indexed write to the destination's float dtype.",
    affected={"torch": Releases("2.0")},
    tested={"torch": "2.16.0"},
    targets=("torch",),
    changes=_changes,
    fails_with="source and destination dtypes match",
    advice=Advice(
        __name__,
        errors=(
            rf"Index put requires the source and destination dtypes match (?! , got {INTEGER} )",
            rf"expected self and source to have same dtypes but got {FLOAT}",
            rf"self \( {FLOAT} \) and source \( \w{{1,60}} \) must have the same scalar type",
            rf"self and source expected to have the same dtype, but got \(self\) {FLOAT}",
            r"Expected self.dtype to be equal to src.dtype",
        ),
        meaning="an indexed write got a source of another dtype than its destination.",
        by_hand="cast the source: source.to(destination.dtype).",
        left_alone="only floats are cast to floats, and only where they stay finite.",
        keywords="scatter index put add",
    ),
)
