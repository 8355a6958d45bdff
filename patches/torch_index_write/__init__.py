from dtype_autofix.core.registry import Advice, Patch
from dtype_autofix.core.wordings import FLOAT, INTEGER

PATCH = Patch(
    summary="Casts the source of an indexed write to the destination's float dtype.",
    affected={"torch": ">=2.0"},
    tested={"torch": "2.16.0"},
    targets=("torch",),
    fails_with="source and destination dtypes match",
    advice=Advice(
        __name__,
        errors=(
            rf"Index put requires the source and destination dtypes match (?! , got {INTEGER} )",
            rf"expected self and source to have same dtypes but got {FLOAT}",
            rf"self \( {FLOAT} \) and source \( \w{{1,60}} \) must have the same scalar type",
            rf"self and source expected to have the same dtype, but got \(self\) {FLOAT}",
            r"Expected self.dtype to be equal to src.dtype",
        ),
        meaning="an indexed write got a source of another dtype than its destination.",
        by_hand="cast the source: source.to(destination.dtype).",
        left_alone="only floats are cast to floats, and only where they stay finite.",
        keywords="scatter index put add",
    ),
)
