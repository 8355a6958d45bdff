from dtype_autofix.authoring import Advice, Patch

PATCH = Patch(
    summary="Warns where Adam ruins float16 weights that cannot be repaired.",
    affected={"torch": ">=2.0"},
    tested={"torch": "2.16.0"},
    targets=("torch",),
    fails_with="without a warning",
    only_warns=True,
    advice=Advice(
        __name__,
        errors=(),
        meaning=(
            "the optimizer divides by an epsilon that is 0 in float16, so the weights become NaN or inf with no error."
        ),
        by_hand="load the model in float32, or call model.float(), and use torch.autocast for speed.",
        left_alone=("this patch only warns. torch_fp16_master_weights is the repair."),
    ),
)
