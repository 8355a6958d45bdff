from dtype_autofix.core.registry import Advice

ADVICE = Advice(
    __name__,
    errors=(r"Promotion for Float8 Types is not supported",),
    meaning="a float8 tensor met another dtype, and torch does not promote float8.",
    by_hand="widen it first, with its scale if it has one: weight.to(torch.bfloat16) * scale.",
    left_alone="a float8 weight is often stored beside a scale, and a cast alone would give wrong numbers.",
    keywords="fp8 promotion quantized lora merge",
)
