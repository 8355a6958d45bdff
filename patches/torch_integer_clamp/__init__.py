from dtype_autofix.authoring import Advice, Patch, wordings

PATCH = Patch(
    summary="Clamps integers in place by a float bound that is a whole number.",
    affected={"torch": ">=2.0"},
    tested={"torch": "2.16.0"},
    targets=("torch",),
    fails_with="can't be cast to the desired output type",
    advice=Advice(
        __name__,
        errors=(),
        shared_errors=(rf"result type \w{{1,60}} can.t be cast to the desired output type {wordings.INTEGER}",),
        raised_in=r"clamp | clip_",
        meaning="integers were clamped in place by a float bound, and the result would be float.",
        by_hand="pass the bound as int(bound) or bound.long(), and None in place of inf.",
        left_alone="a bound with a fraction could be rounded either way.",
    ),
)
