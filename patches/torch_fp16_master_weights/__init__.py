from dtype_autofix.authoring import Advice, Patch

PATCH = Patch(
    summary="Makes float16 weights float32 before Adam ruins them.",
    affected={"torch": ">=2.0"},
    tested={"torch": "2.16.0"},
    targets=("torch",),
    fails_with="no longer finite",
    advice=Advice(
        __name__,
        errors=(),
        meaning=(
            "the optimizer divides by an epsilon that is 0 in float16, so the weights become NaN or inf with no error."
        ),
        by_hand="load the model in float32, or call model.float(), and use torch.autocast for speed.",
        left_alone=("weights that FSDP or ZeRO has flattened, and tensor subclasses, cannot be retyped in place."),
        keywords="adam adamw optimizer eps epsilon nan weights",
    ),
)
