from dtype_autofix.core.registry import Advice, Patch

PATCH = Patch(
    summary="Warns when an optimizer's epsilon is zero in its float16 weights.",
    affected={"torch": ">=2.0"},
    tested={"torch": "2.16.0"},
    targets=("torch",),
    fails_with="without a warning",
    advice=Advice(
        __name__,
        errors=(),
        meaning=(
            "the optimizer divides by an epsilon that is 0 in float16, so the weights become NaN or inf with no error."
        ),
        by_hand="train in float32 (model.float(), with autocast for speed) or in bfloat16.",
        left_alone=(
            "the repair doubles the weights' memory, so it is opt-in: DTYPE_AUTOFIX_ENABLE=torch_fp16_master_weights."
        ),
    ),
)
