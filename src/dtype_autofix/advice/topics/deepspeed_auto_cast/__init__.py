from dtype_autofix.core.registry import Advice

ADVICE = Advice(
    __name__,
    errors=(),
    shared_errors=(r"argument \#1 .indices. to have one of the following scalar types",),
    called_from=("deepspeed", ">=0.7.0,<0.15.3"),
    meaning=(
        "token ids reached the model as floats. DeepSpeed 0.7.0 to 0.15.2 casts every input when "
        "fp16.auto_cast is true."
    ),
    by_hand=(
        'set "auto_cast": false in the fp16 section and cast float inputs yourself, or upgrade to DeepSpeed 0.15.3.'
    ),
    left_alone=("float16 is exact only up to 2048, so the ids have already been rounded to other tokens."),
)
