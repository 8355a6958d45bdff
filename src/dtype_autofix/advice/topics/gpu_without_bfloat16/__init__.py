from dtype_autofix.core.registry import Advice

ADVICE = Advice(
    __name__,
    errors=(
        r"Current CUDA Device does not support bfloat16",
        r"Bfloat16 is only supported on GPUs with compute capability",
        r"Your setup doesn.t support bf16",
        r"bf16 mixed precision requires",
        r"Feature . \.bf16 . requires \.target sm_80",
        r"does not support bfloat16 compilation natively",
    ),
    meaning="this GPU has no bfloat16, which needs compute capability 8.0. A T4 and a V100 have less.",
    by_hand="use float32 weights under torch.autocast('cuda', torch.float16) with a GradScaler (fp16=True in Trainer).",
    left_alone="a model that was trained in bfloat16 can overflow in float16, so the change is your choice.",
    keywords="gpu t4 v100 p100 turing volta colab support supported not compute capability",
)
