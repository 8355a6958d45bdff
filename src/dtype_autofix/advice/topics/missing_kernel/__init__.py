from dtype_autofix.core.registry import Advice
from dtype_autofix.core.wordings import FLOAT, NOT_FLOAT

ADVICE = Advice(
    __name__,
    errors=(
        rf"not implemented for ' (?: {FLOAT} | {NOT_FLOAT} | Complex )",
        r"Low precision dtypes not supported",
        r"Unsupported dtype (?: Half | BFloat16 )",
        r"input tensor must be either float or double dtype",
        r"Input dtype must be either a floating point or complex dtype",
        r"only implemented on integer and Boolean-type tensors",
        r"FlashAttention only supports? fp16 and bf16",
    ),
    meaning="this operator has no kernel for that dtype on this device.",
    by_hand=("run it in a dtype that it has, mostly float32, and cast back: op(x.float()).to(x.dtype)."),
    left_alone="the right dtype, and whether to cast back, depend on what the result is for.",
)
