from dtype_autofix.authoring import Advice, Patch

PATCH = Patch(
    summary="Makes half-precision trainable weights float32 for a GradScaler.",
    affected={"torch": ">=2.0"},
    tested={"torch": "2.16.0"},
    targets=("torch",),
    fails_with="Attempting to unscale FP16 gradients",
    advice=Advice(
        __name__,
        errors=(
            r"Attempting to unscale FP16 gradients",
            r"non_finite_check_and_unscale \w{0,60} . not implemented for .BFloat16",
        ),
        meaning=(
            "GradScaler (fp16=True in Trainer) needs float32 trainable weights; autocast is what computes in half "
            "precision."
        ),
        by_hand=(
            "load the model in float32, or set p.data = p.data.float() for each trainable p before wrapping the model."
        ),
        left_alone=("weights that FSDP or ZeRO has flattened, and tensor subclasses, cannot be retyped in place."),
        keywords="gradscaler unscale amp gradients",
    ),
)
