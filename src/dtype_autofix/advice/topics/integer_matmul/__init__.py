from dtype_autofix.core.registry import Advice
from dtype_autofix.core.wordings import FLOAT, NOT_FLOAT, mismatches

ADVICE = Advice(
    __name__,
    errors=(
        *mismatches(FLOAT, NOT_FLOAT).values(),
        *(mismatches(NOT_FLOAT, FLOAT)[name] for name in ("addmm", "mm")),
    ),
    shared_errors=(mismatches(NOT_FLOAT, FLOAT)["any"],),
    meaning=(
        "a float met an integer or float8 tensor in a matrix product: quantized weights, or ids that skipped "
        "the embedding."
    ),
    by_hand=(
        "dequantize the weights with their scales, or use their library's layer. Cast with .float() only plain numbers."
    ),
    left_alone=("quantized values mean nothing without their scales, so a cast would run and give wrong numbers."),
)
