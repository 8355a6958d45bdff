from dtype_autofix.authoring import Advice, Patch, wordings

PATCH = Patch(
    summary="Widens ids in a narrow or unsigned integer dtype to int64.",
    affected={"torch": ">=2.0"},
    tested={"torch": "2.16.0"},
    targets=("torch", "transformers.generation.utils"),
    fails_with="'indices' to have one of",
    advice=Advice(
        __name__,
        errors=(rf"scalar types {wordings.NARROW_IDS}",),
        meaning="ids are stored in an integer dtype that this operator does not take.",
        by_hand="pass ids.long().",
        left_alone="ids are widened for embeddings, gather and losses. Indexing with [] is too frequent to be wrapped.",
        keywords="uint16 uint32 int16 unsigned embedding token",
        shared_errors=wordings.NOT_AN_INDEX,
        raised_in=r"< (?: int8 | int16 | int32 | uint16 | uint32 | uint64 ) >",
    ),
)
