from types import ModuleType

from dtype_autofix.core.engine import Change
from dtype_autofix.core.registry import Advice, Patch, Releases
from dtype_autofix.core.wordings import INTEGER
from dtype_autofix.intercept.late import deferred
from dtype_autofix.intercept.rules import on_refusal, spellings

_FIX = f"{__name__}.fix"


def _changes(torch: ModuleType) -> list[Change]:
    table = spellings(torch, "clamp_ clip_", "input min max")
    table |= spellings(torch, "clamp_min_", "input min") | spellings(torch, "clamp_max_", "input max")
    return [*on_refusal(torch, table, deferred(_FIX, "make_bounds_whole"), spares_fallbacks=True)]


PATCH = Patch(
    summary="Clamps integers in place by a float bound that is a whole number.",
    affected={"torch": Releases("2.0")},
    tested={"torch": "2.16.0"},
    targets=("torch",),
    changes=_changes,
    fails_with="can't be cast to the desired output type",
    advice=Advice(
        __name__,
        errors=(),
        shared_errors=(rf"result type \w{{1,60}} can.t be cast to the desired output type {INTEGER}",),
        raised_in=r"clamp | clip_",
        meaning="integers were clamped in place by a float bound, and the result would be float.",
        by_hand="pass the bound as int(bound) or bound.long(), and None in place of inf.",
        left_alone="a bound with a fraction could be rounded either way.",
    ),
)
