from dtype_autofix.authoring import Advice, Patch

PATCH = Patch(
    summary="Lets configs, tokenizers and Trainer save dtypes and NumPy values.",
    affected={"transformers": ">=4.0"},
    tested={"transformers": "5.27.1"},
    targets=(
        "transformers.configuration_utils",
        "transformers.feature_extraction_utils",
        "transformers.generation.configuration_utils",
        "transformers.image_processing_base",
        "transformers.image_processing_utils",
        "transformers.processing_utils",
        "transformers.tokenization_utils_base",
        "transformers.trainer_callback",
        "transformers.trainer_pt_utils",
        "transformers.training_args",
        "transformers.utils.quantization_config",
        "transformers.video_processing_utils",
        "peft.config",
    ),
    fails_with="is not JSON serializable",
    advice=Advice(
        __name__,
        errors=(
            r"type (?: \w{0,60}dtype | ndarray | Tensor | u?int\d{1,3} | float\d{1,3} | bool_? )"
            r" is not JSON serializable",
            r"keys must be str, int, float, bool or None, not (?:numpy\.)? u?int\d{1,3}",
        ),
        meaning="JSON has no form for dtypes, NumPy values or tensors.",
        by_hand="store value.tolist(), or a dtype's name such as 'bfloat16'.",
        left_alone=("only transformers' own writers are patched, since other libraries rely on json raising."),
        keywords="json serializable",
    ),
)
