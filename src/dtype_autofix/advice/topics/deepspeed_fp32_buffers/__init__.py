from dtype_autofix.core.registry import Advice
from dtype_autofix.core.wordings import FLOATS_DIFFER

ADVICE = Advice(
    __name__,
    errors=(),
    shared_errors=(*FLOATS_DIFFER.values(),),
    called_from=("deepspeed", ">=0.19.2"),
    meaning=(
        "two float dtypes met. From 0.19.2 DeepSpeed leaves a model's buffers in float32, which is the likely cause."
    ),
    by_hand=(
        'set "data_types": {"buffer_dtype": "bf16"} in the DeepSpeed config, or cast the buffer where it is used.'
    ),
    left_alone=("some buffers need float32, such as rotary frequencies, and only the model's author knows which."),
)
