from dtype_autofix.core.registry import Advice, Patch

PATCH = Patch(
    summary="Reads 1 - bool_mask as ~bool_mask, and 0/1 integer masks as bool.",
    affected={"torch": ">=2.0"},
    tested={"torch": "2.16.0"},
    targets=("torch",),
    fails_with="with a bool tensor is not supported",
    opt_in=True,
    advice=Advice(
        __name__,
        errors=(
            r"Subtraction, the .-. operator, with (?: a bool tensor | two bool tensors )",
            r"Negation, the .-. operator, on a bool tensor",
            r"masked_\w{1,60} only supports boolean masks",
            r"expected BoolTensor",
            r"where expected condition to be a boolean tensor",
            r"expected mask dtype to be Bool",
        ),
        meaning=("masks are bool: they are inverted with ~, and an integer mask is not taken for one."),
        by_hand=(
            "write ~mask for 1 - mask, and mask == 1 or mask == 0 for an integer mask. On integers, ~ gives -1 and -2."
        ),
        left_alone=(
            "only 1 - mask, and integer masks of 0 and 1, have a single reading. Other values would all count as True."
        ),
    ),
)
