from types import ModuleType

from dtype_autofix.core.engine import Change
from dtype_autofix.core.registry import Advice, Patch, Releases
from dtype_autofix.core.wordings import FLOAT, FLOATS_DIFFER
from dtype_autofix.intercept.late import deferred
from dtype_autofix.intercept.rules import on_refusal, spellings

_FIX = f"{__name__}.fix"
# Those that are neither layers, products nor indexed writes.
_OPERATORS = """
    grid_sampler grid_sampler_2d grid_sampler_3d cdist quantile nanquantile histogram histogramdd
    allclose isclose heaviside complex polar meshgrid cartesian_prod stft istft
    cholesky_solve lu_solve triangular_solve ormqr orgqr
    linalg.solve linalg.solve_ex linalg.solve_triangular linalg.lstsq linalg.lu_solve linalg.ldl_solve
    linalg.tensorsolve linalg.householder_product linalg.pinv linalg.matrix_rank
"""
_LERPS_OF_LISTS = dict.fromkeys(["_foreach_lerp", "_foreach_lerp_"], "self tensors1 weight")


def _changes(torch: ModuleType) -> list[Change]:
    return [
        *on_refusal(torch, spellings(torch, _OPERATORS), deferred(_FIX, "promote"), spares_fallbacks=True),
        *on_refusal(torch, spellings(torch, "lerp"), deferred(_FIX, "promote_lerp"), spares_fallbacks=True),
        *on_refusal(torch, _LERPS_OF_LISTS, deferred(_FIX, "promote_each_lerp"), spares_fallbacks=True),
    ]


PATCH = Patch(
    summary="Promotes mixed floats in lerp, grid_sample, solvers and others.",
    affected={"torch": Releases("2.0")},
    tested={"torch": "2.16.0"},
    targets=("torch",),
    changes=_changes,
    fails_with="for `end`",
    advice=Advice(
        __name__,
        errors=(
            rf"expected dtype {FLOAT} for .\w{{1,60}}. but got dtype",
            rf"{FLOAT} did not match {FLOAT}",
            r"to have the same dtype, but (?: found | got ) (?: A | B | b ) ",
            r"expected input and grid to have same dtype",
            r"q tensor must be same dtype as the input",
        ),
        shared_errors=(FLOATS_DIFFER["any"],),
        raised_in=r"grid_sample | cdist | lerp | solve",
        meaning="an operator got two float dtypes, and needs one.",
        by_hand="cast the narrower operand up with .float() or .double(). Keep a moving average in the wider dtype.",
        left_alone="float16 with bfloat16 has no wider one, and an average in a narrower dtype would not move.",
        keywords="lerp grid sample solve allclose ema average",
    ),
)
