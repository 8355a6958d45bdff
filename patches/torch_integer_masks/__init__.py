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
        left_alone="only a mask of 0 and 1 has a single reading. Other values would all count as True.",
        keywords="masked fill where mask boolean",
    ),
)
