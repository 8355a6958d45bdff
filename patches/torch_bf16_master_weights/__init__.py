from dtype_autofix.authoring import Advice, Patch

PATCH = Patch(
    summary="Steps float32 copies of bfloat16 weights, so that small updates add up.",
    affected={"torch": ">=2.0"},
    tested={"torch": "2.16.0"},
    targets=("torch", "transformers.optimization"),
    fails_with="the updates were lost",
    opt_in=True,
    changes_healthy_runs=True,
    advice=Advice(
        __name__,
        errors=(),
        meaning="an update that is under 1/256 of a bfloat16 weight can be rounded away.",
        by_hand="load the model in float32 and train under torch.autocast (bf16=True in Trainer).",
        left_alone="only the optimizers of torch and transformers are given float32 copies.",
    ),
)
