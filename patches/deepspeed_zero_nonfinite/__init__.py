from dtype_autofix.authoring import Advice, Patch

PATCH = Patch(
    summary="Skips a ZeRO step with non-finite gradients in bfloat16 or float32.",
    affected={"deepspeed": ">=0.11.2,<0.19.8"},
    tested={"deepspeed": "0.20.3"},
    targets=(
        "deepspeed.runtime.zero.stage_1_and_2",
        "deepspeed.runtime.zero.stage3",
        "deepspeed.runtime.bf16_optimizer",
        "deepspeed.runtime.engine",
    ),
    fails_with="Got Long|NaN was written",
    advice=Advice(
        __name__,
        errors=(r"linalg.(?:vector_)?norm: Expected a floating point or complex tensor as input. Got Long",),
        meaning=("under DeepSpeed ZeRO, the gradients were NaN or inf, and their norm was reported as the integer -1."),
        by_hand=(
            "find the batch or the learning rate behind it, and upgrade to DeepSpeed 0.19.8, which skips such steps."
        ),
        left_alone=(
            "it was not a ZeRO step, or check_grad_overflow is false. Elsewhere, call .float() before taking a norm."
        ),
        keywords="zero deepspeed offload gradient nan",
    ),
)
