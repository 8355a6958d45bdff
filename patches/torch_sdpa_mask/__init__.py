from dtype_autofix.authoring import Advice, Patch

FLOAT32_ON_CUDNN = ">=2.4,<2.14"
BOOL_ROWS_ON_CUDNN = "<2.12"  # Later releases write False as -inf themselves.

PATCH = Patch(
    summary="Casts an attention mask to a dtype that the kernel reads correctly.",
    affected={"torch": ">=2.0"},
    tested={"torch": "2.16.0"},
    targets=("torch",),
    fails_with="attn_mask dtype",
    links=("https://github.com/pytorch/pytorch/issues/196678",),
    parts={
        "masks that torch refuses": {},
        "float32 masks with float64 queries": {"torch": ">=2.4"},
        "float32 masks on cuDNN": {"torch": FLOAT32_ON_CUDNN},
        "rows of False on cuDNN": {"torch": BOOL_ROWS_ON_CUDNN},
    },
    advice=Advice(
        __name__,
        errors=(
            r"Expected attn_mask dtype to be bool",
            r"invalid dtype for bias",
        ),
        meaning=(
            "scaled_dot_product_attention takes a bool mask (True attends) or an additive one in the query's dtype."
        ),
        by_hand=("pass mask.bool() for ones and zeros, or mask.to(query.dtype) for an additive mask."),
        left_alone=(
            "an integer mask is read only if it is ones and zeros with a 1 in it, or additive. The -1 and -2 that "
            "~mask and mask - 1 make are neither."
        ),
        keywords="attention mask sdpa cudnn scaled dot product padding attn",
    ),
)
