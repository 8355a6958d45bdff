from dtype_autofix.authoring import Advice, Patch, wordings

PATCH = Patch(
    summary="Casts the source of an indexed write to the destination's dtype.",
    affected={"torch": ">=2.0"},
    tested={"torch": "2.16.0"},
    targets=("torch",),
    fails_with="source and destination dtypes match",
    advice=Advice(
        __name__,
        errors=(
            rf"Index put requires the source and destination dtypes match (?! , got {wordings.INTEGER} )",
            *wordings.writes(wordings.FLOAT, r"\w"),
            *wordings.writes(wordings.INTEGER, wordings.INTEGER),
            r"Expected self.dtype to be equal to src.dtype",
        ),
        meaning="an indexed write got a source of another dtype than its destination.",
        by_hand="cast the source: source.to(destination.dtype).",
        left_alone="floats are cast only to floats, where they stay finite, and integers only to wider ones.",
        keywords="scatter index put add",
    ),
)
