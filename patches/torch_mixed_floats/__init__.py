from dtype_autofix.authoring import Advice, Patch, wordings

PATCH = Patch(
    summary="Promotes mixed floats in lerp, grid_sample, solvers and others.",
    affected={"torch": ">=2.0"},
    tested={"torch": "2.16.0"},
    targets=("torch",),
    fails_with="for `end`",
    advice=Advice(
        __name__,
        errors=(
            rf"expected dtype {wordings.FLOAT} for .\w{{1,60}}. but got dtype",
            rf"{wordings.FLOAT} did not match {wordings.FLOAT}",
            r"to have the same dtype, but (?: found | got ) (?: A | B | b ) ",
            r"expected input and grid to have same dtype",
            r"q tensor must be same dtype as the input",
        ),
        shared_errors=(wordings.FLOATS_DIFFER["any"], wordings.TENSOR_LISTS_DIFFER),
        raised_in=r"grid_sample | cdist | lerp | solve | swa_utils",
        meaning="an operator got two float dtypes, and needs one.",
        by_hand="cast the narrower operand up with .float() or .double(). Keep a moving average in the wider dtype.",
        left_alone="float16 with bfloat16 has no wider one, and an average in a narrower dtype would not move.",
        keywords="lerp grid sample solve allclose ema average",
        fixes={
            r"lerp_ .{0,400}? expected dtype (?: c10:: )? (?: Half | BFloat16 )": (
                "keep the average in float32 from where it is made. For one large step, write "
                "w.copy_(w.float().lerp(z, weight))."
            ),
        },
    ),
)
