from dtype_autofix.core.registry import Advice
from dtype_autofix.core.wordings import BYTE, FLOAT, QUANTIZED, mismatches

ADVICE = Advice(
    __name__,
    errors=(
        *mismatches(FLOAT, f"(?: {QUANTIZED} | {BYTE} )").values(),
        *mismatches(QUANTIZED, FLOAT).values(),
    ),
    meaning="a float met an int8, uint8 or float8 tensor in a matrix product, and that is how weights are quantized.",
    by_hand="dequantize the weights, as in weight.float() * scale, or use their library's layer.",
    left_alone="quantized values mean nothing without their scales, so a cast would run and give wrong numbers.",
    keywords="quantized int8 float8 fp8 char",
)
