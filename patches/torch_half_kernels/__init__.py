from dtype_autofix.authoring import Advice, Patch

PATCH = Patch(
    summary="Computes in float32 what has no half-precision kernel.",
    affected={"torch": ">=2.0"},
    tested={"torch": "2.16.0"},
    targets=("torch",),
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
