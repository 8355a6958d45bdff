from dtype_autofix.authoring import Advice, Patch

PATCH = Patch(
    summary="Reads 1 - bool_mask as ~bool_mask.",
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
        ),
        meaning="a bool mask is inverted with ~, and not by subtraction.",
        by_hand="write ~mask for 1 - mask, or 1 - mask.float() where the result goes into arithmetic.",
        left_alone="only 1 - mask is read, and only on a plain tensor.",
    ),
)
