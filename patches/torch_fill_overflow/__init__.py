from dtype_autofix.authoring import Advice, Patch

PATCH = Patch(
    summary="Replaces a fill value such as -1e9 with the half-precision minimum.",
    affected={"torch": ">=2.0"},
    tested={"torch": "2.16.0"},
    targets=("torch",),
    fails_with="without overflow",
    advice=Advice(
        __name__,
        errors=(r"value cannot be converted to type (?: at | c10 ) :: (?: Half | BFloat16 ) without overflow",),
        meaning="a fill value such as -1e9 does not fit the tensor's dtype. float16 ends at 65504.",
        by_hand=("use torch.finfo(tensor.dtype).min. With -inf, a row that is all padding becomes NaN."),
        left_alone="only a value that stands for minus infinity is replaced, and no quantity or marker.",
        keywords="1e9 masked fill",
    ),
)
