from dtype_autofix.authoring import Advice, Patch

PATCH = Patch(
    summary="Warns where most updates to bfloat16 weights are rounded away.",
    affected={"torch": ">=2.0"},
    tested={"torch": "2.16.0"},
    targets=("torch",),
    fails_with="without a warning",
    only_warns=True,
    advice=Advice(
        __name__,
        errors=(),
        meaning="an update that is under 1/256 of a bfloat16 weight can be rounded away.",
        by_hand="load the model in float32 and train under torch.autocast (bf16=True in Trainer).",
        left_alone="some people choose pure bfloat16, so this patch only warns.",
        keywords="updates learning rate not loss decreasing stuck finetuning",
    ),
)
