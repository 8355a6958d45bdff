from dtype_autofix.authoring import Advice, Patch

PATCH = Patch(
    summary="Reads dtype names, and the dtype= keyword on older transformers.",
    affected={"transformers": ">=4.9"},
    tested={"transformers": "5.27.1"},
    targets=("transformers.modeling_utils", "transformers.configuration_utils", "transformers.pipelines", "torch"),
    fails_with=r"torch\.dtype|torch\.bfloat16|is_floating_point",
    advice=Advice(
        __name__,
        errors=(
            r"__init__\(\) got an unexpected keyword argument .dtype",
            r"dtype. (?: can be one of | can be either | provided as a .str. can only be )",
            r"module .torch. has no attribute .torch\.",
            r".str. object has no attribute .is_floating_point",
            r"invalid dtype object: only floating-point types are supported as the default type",
            r"model_kwargs. are not used by the model: \[.dtype",
        ),
        meaning=("transformers got a dtype under a name or a keyword that this release does not know."),
        by_hand=(
            "pass a torch.dtype such as torch.bfloat16, as torch_dtype= before transformers 4.56 and as dtype= after."
        ),
        left_alone=("short forms such as 'bf16' are not guessed, nor is a choice made between two different dtypes."),
    ),
)
