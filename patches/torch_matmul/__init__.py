from dtype_autofix.authoring import Advice, Patch, wordings

PATCH = Patch(
    summary="Promotes the operands of matmul, @, bmm and einsum to the wider float.",
    affected={"torch": ">=2.0"},
    tested={"torch": "2.16.0"},
    targets=("torch",),
    fails_with="same dtype|expected scalar type",
    advice=Advice(
        __name__,
        errors=(
            wordings.FLOATS_DIFFER["mm"],
            r"addmv input tensors must have the same dtype",
            r"expected both vectors to have same dtype",
            r"Input dtypes must be the same, got",
            r"both inputs should have same dtype",
        ),
        shared_errors=(
            wordings.FLOATS_DIFFER["any"],
            wordings.FLOATS_DIFFER["addmm"],
            wordings.FLOATS_DIFFER["old addmm"],
        ),
        raised_in=r"@ | matmul | einsum | mm \( | mv \( | dot | inner",
        meaning=("a matrix product got two float dtypes, and torch does not promote them as it does for + and *."),
        by_hand="cast the narrower operand up, as in a.float() @ b, or a.double() @ b beside float64.",
        left_alone="float16 with bfloat16 has no wider one, and a narrower out= may be the wrong one.",
        keywords="matmul bmm mm einsum dot product",
    ),
)
