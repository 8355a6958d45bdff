from dtype_autofix.authoring import Advice, Patch

PATCH = Patch(
    summary="Redraws a token of probability 0 that float16 sampling has picked.",
    affected={"torch": ">=2.1,<2.16"},
    tested={"torch": "2.16.0"},
    targets=("torch",),
    fails_with="probability 0",
    links=("https://github.com/pytorch/pytorch/issues/192812",),
    advice=Advice(
        __name__,
        errors=(),
        meaning="on the CPU, multinomial now and then picks a category of probability 0 from float16 probabilities.",
        by_hand="sample from probabilities.float().",
        left_alone="only plain tensors on the CPU are looked at.",
        keywords="multinomial sampling banned token",
    ),
)
