from dtype_autofix.authoring import Advice, Patch

PATCH = Patch(
    summary="Reads a mask of integer zeros and ones as bool.",
    affected={"torch": ">=2.0"},
    tested={"torch": "2.16.0"},
    targets=("torch",),
    fails_with="boolean|Bool",
    advice=Advice(
        __name__,
        errors=(
            r"masked_\w{1,60} only supports boolean masks",
            r"expected BoolTensor",
            r"where expected condition to be a boolean tensor",
            r"expected mask dtype to be Bool",
        ),
        meaning="masks are bool, and an integer mask is not taken for one.",
        by_hand="write mask == 1 or mask == 0, whichever you mean. On integers, ~ gives -1 and -2.",
        left_alone="a mask is read only if it holds just 0 and 1, and cannot be the wrong way round.",
        keywords="masked fill where mask boolean",
    ),
)
