from dtype_autofix.authoring import Advice, Patch

PATCH = Patch(
    summary="Redoes in float32 a float16 loss whose sum or count overflows.",
    affected={"torch": ">=2.0"},
    tested={"torch": "2.16.0"},
    targets=("torch",),
    fails_with="the loss is wrong",
    advice=Advice(
        __name__,
        errors=(),
        meaning="a float16 loss adds up its terms, and counts them, in float16, which ends at 65504.",
        by_hand="take the loss on logits.float().",
        left_alone="a loss over fewer than 1,024 terms is not looked at.",
        keywords="mean zero 0 inf loss nan cross entropy",
    ),
)
