from dtype_autofix.core.registry import Advice

ADVICE = Advice(
    __name__,
    errors=(
        r"Flash Attention [\d.]{0,4} only supports? (?: fp16 | torch\.float16 )",
        r"Expected query, key and value to all be of dtype: \{ Half, BFloat16",
    ),
    meaning="flash attention takes only float16 and bfloat16, and it got float32.",
    by_hand="load the model with dtype=torch.bfloat16, or run it under torch.autocast('cuda', torch.bfloat16).",
    left_alone="either half dtype changes the numbers, and so does another kernel. Which will do is your choice.",
    keywords="flash flashattention attention attn 2",
)
