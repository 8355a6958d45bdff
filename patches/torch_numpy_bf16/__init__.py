from dtype_autofix.authoring import Advice, Patch

PATCH = Patch(
    summary="Hands NumPy a read-only float32 copy of a bfloat16 tensor.",
    affected={"torch": ">=2.0"},
    tested={"torch": "2.16.0"},
    targets=("torch",),
    fails_with="unsupported ScalarType BFloat16",
    advice=Advice(
        __name__,
        errors=(r"Got unsupported ScalarType BFloat16",),
        meaning="NumPy has no bfloat16.",
        by_hand="call tensor.float().numpy(), which is exact.",
        left_alone="only plain tensors are converted, and only where a copy will do for a view.",
        keywords="numpy pandas sklearn matplotlib",
    ),
)
