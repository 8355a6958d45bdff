from dtype_autofix.authoring import Advice, Patch, wordings

PATCH = Patch(
    summary="Casts activations for the float32 adapters and heads of a half model.",
    affected={"adapters": ">=0.1.0"},
    tested={"adapters": "1.3.0"},
    targets=(
        "adapters.methods.lora",
        "adapters.methods.bottleneck",
        "adapters.methods.modeling",
        "adapters.methods.prefix_tuning",
        "adapters.methods.prompt_tuning",
        "adapters.methods.reft",
        "adapters.heads.base",
        "adapters.heads.language_modeling",
        "adapters.heads.dependency_parsing",
    ),
    fails_with="same dtype|expected scalar type",
    advice=Advice(
        __name__,
        errors=(),
        shared_errors=(*wordings.FLOATS_DIFFER.values(),),
        raised_in=r"adapters.(methods|heads)",
        meaning=("adapters adds float32 weights to a half-precision model, and casts nothing between them."),
        by_hand=(
            "run the model under torch.autocast (bf16=True in Trainer), which keeps the adapter's weights in float32."
        ),
        left_alone="only half-precision activations that meet float32 adapter weights are cast.",
        keywords="adapter lora",
    ),
)
