from dtype_autofix.authoring import Advice, Patch, wordings

PATCH = Patch(
    summary="Casts the source of an indexed write to the destination's float dtype.",
    affected={"torch": ">=2.0"},
    tested={"torch": "2.16.0"},
    targets=("torch",),
    fails_with="source and destination dtypes match",
    advice=Advice(
        __name__,
        errors=(
            rf"Index put requires the source and destination dtypes match (?! , got {wordings.INTEGER} )",
            rf"expected self and source to have same dtypes but got {wordings.FLOAT}",
            rf"self \( {wordings.FLOAT} \) and source \( \w{{1,60}} \) must have the same scalar type",
            rf"self and source expected to have the same dtype, but got \(self\) {wordings.FLOAT}",
            r"Expected self.dtype to be equal to src.dtype",
        ),
        meaning="an indexed write got a source of another dtype than its destination.",
        by_hand="cast the source: source.to(destination.dtype).",
        left_alone="only floats are cast to floats, and only where they stay finite.",
        keywords="scatter index put add",
    ),
)
