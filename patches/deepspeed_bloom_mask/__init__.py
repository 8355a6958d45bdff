from dtype_autofix.authoring import Advice, Patch

PATCH = Patch(
    summary="Stops DeepSpeed's BLOOM attention from inverting the attention mask.",
    affected={"deepspeed": ">=0.8.0"},
    tested={"deepspeed": "0.20.3"},
    targets=("deepspeed.ops.transformer.inference.ds_attention",),
    fails_with="with a bool tensor is not supported|not BLOOM's",
    advice=Advice(
        __name__,
        errors=(),
        shared_errors=(r"Subtraction, the .-. operator, with a bool tensor",),
        raised_in=r"ds_attention",
        meaning=(
            "DeepSpeed computes 1 - mask on BLOOM's mask, in which True means hidden. Casting it with .int() "
            "inverts attention."
        ),
        by_hand=("use DeepSpeed 0.14.1 or later with transformers 4.35 to 4.43, which agree on the mask."),
        left_alone=("only a 4-D bool mask, or a 2-D one that DeepSpeed does not invert, has a known meaning."),
    ),
)
