from types import ModuleType

from dtype_autofix.core.engine import Change
from dtype_autofix.core.registry import Advice, Patch, Releases
from dtype_autofix.core.wordings import FLOATS_DIFFER
from dtype_autofix.intercept.late import deferred
from dtype_autofix.intercept.rules import on_refusal, spellings

_FIX = f"{__name__}.fix"
# Every backend leaves these to torch's own kernels, which want one dtype.
_WANT_ONE_DTYPE = "matmul __matmul__ linalg.matmul mm bmm addmm baddbmm"
_OTHERS = """
    mv dot vdot inner addmv addbmm einsum tensordot chain_matmul cross
    linalg.multi_dot linalg.vecdot linalg.cross
"""


def _changes(torch: ModuleType) -> list[Change]:
    promote, will_refuse = deferred(_FIX, "promote"), deferred(_FIX, "will_refuse")
    return [
        *on_refusal(torch, spellings(torch, _WANT_ONE_DTYPE), promote, will_refuse, spares_fallbacks=True),
        *on_refusal(torch, spellings(torch, _OTHERS), promote, spares_fallbacks=True),
    ]


PATCH = Patch(
    summary="Promotes the operands of matmul, @, bmm and einsum to the wider float.",
    affected={"torch": Releases("2.0")},
    tested={"torch": "2.16.0"},
    targets=("torch",),
    changes=_changes,
    fails_with="same dtype|expected scalar type",
    advice=Advice(
        __name__,
        errors=(
            FLOATS_DIFFER["mm"],
            r"addmv input tensors must have the same dtype",
            r"expected both vectors to have same dtype",
            r"Input dtypes must be the same, got",
            r"both inputs should have same dtype",
        ),
        shared_errors=(FLOATS_DIFFER["any"], FLOATS_DIFFER["addmm"], FLOATS_DIFFER["old addmm"]),
        raised_in=r"@ | matmul | einsum | mm \( | mv \( | dot | inner",
        meaning=("a matrix product got two float dtypes, and torch does not promote them as it does for + and *."),
        by_hand="cast the narrower operand up, as in a.float() @ b, or a.double() @ b beside float64.",
        left_alone="float16 with bfloat16 has no wider one, and a narrower out= may be the wrong one.",
        keywords="matmul bmm mm einsum dot product",
    ),
)
