from dtype_autofix.core.registry import Advice, Patch
from dtype_autofix.core.wordings import NARROW_IDS

PATCH = Patch(
    summary="Widens ids in a narrow or unsigned integer dtype to int64.",
    affected={"torch": ">=2.0"},
    tested={"torch": "2.13.0"},
    targets=("torch",),
    fails_with="'indices' to have one of",
    advice=Advice(
        __name__,
        errors=(rf"scalar types {NARROW_IDS}",),
        meaning="ids are stored in an integer dtype that this operator does not take.",
        by_hand="pass ids.long(), which is exact.",
        left_alone="the ids are out of range in int64 too, or are of a tensor subclass.",
    ),
)
