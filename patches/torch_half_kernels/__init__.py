from types import ModuleType

from dtype_autofix.core.engine import Change
from dtype_autofix.core.registry import Advice, Patch, Releases
from dtype_autofix.intercept.late import deferred
from dtype_autofix.intercept.rules import before, on_refusal, spellings

from . import tables

_FIX = f"{__name__}.fix"


def _changes(torch: ModuleType) -> list[Change]:
    from dtype_autofix.intercept.tracing import RELEASE

    changes: list[Change] = []
    added = [names for release, names in tables.COME_BACK_FROM.items() if release <= RELEASE]
    for always, by_release, decide in (
        (tables.STAY_FLOAT32, tables.STAY_FLOAT32_BEFORE, deferred(_FIX, "widen")),
        (" ".join([tables.COME_BACK, *added]), tables.COME_BACK_BEFORE, deferred(_FIX, "widen_and_cast_back")),
    ):
        names = " ".join([always, *(names for release, names in by_release.items() if release > RELEASE)])
        changes += on_refusal(torch, spellings(torch, names), decide, spares_fallbacks=True, is_last_resort=True)
    if RELEASE < (2, 2):  # These draw a seed before they refuse, so a second try would draw other numbers.
        from .fix import drops_float16, widen_dropout

        changes += before(torch, spellings(torch, tables.DROPOUTS, "input p train"), widen_dropout, drops_float16)
    return changes


PATCH = Patch(
    summary="Computes in float32 what has no half-precision kernel.",
    affected={"torch": Releases("2.0")},
    tested={"torch": "2.16.0"},
    targets=("torch",),
    changes=_changes,
    fails_with="not implemented for|only supports floating-point",
    advice=Advice(
        __name__,
        errors=(
            r"not implemented for ' (?: Half | BFloat16 )",
            r"Low precision dtypes not supported",
            r"Unsupported dtype (?: Half | BFloat16 )",
            r"input tensor must be either float or double dtype",
            r"view_as_complex is only supported for half, float and double",
        ),
        meaning="this operator has no half-precision kernel on this device.",
        by_hand="pass its operands as x.float().",
        left_alone="only the listed operators are redone in float32: not their backward alone, and not with out=.",
        keywords="svd fft cdist quantile ctc linalg interpolate implemented not kernel cpu",
    ),
)
