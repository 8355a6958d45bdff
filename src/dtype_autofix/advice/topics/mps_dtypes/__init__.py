from dtype_autofix.core.registry import Advice

ADVICE = Advice(
    __name__,
    errors=(
        r"Cannot convert a MPS Tensor to float64",
        r"MPS framework doesn.t support float64",
        r"(?: BFloat16 | Double | float64 ) is not supported on MPS",
        r"Trying to convert \w{1,30}? to the MPS backend",
        r"MPS BFloat16 is only supported on MacOS",
    ),
    meaning="Apple's MPS has no float64, and has bfloat16 only from macOS 14 with a recent torch.",
    by_hand="cast before the move: x.to(torch.float32).to('mps').",
    fixes={r"BFloat16": "load the model with dtype=torch.float32, or upgrade macOS and torch."},
    left_alone="another dtype gives other numbers, and which one will do is your choice.",
    keywords="mps apple mac macos metal silicon m1 m2 m3 m4 double",
)
