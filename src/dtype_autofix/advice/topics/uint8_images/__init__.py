from dtype_autofix.core.registry import Advice
from dtype_autofix.core.wordings import BYTE, FLOAT, mismatches

ADVICE = Advice(
    __name__,
    errors=(
        mismatches(BYTE, FLOAT)["conv"],
        mismatches(BYTE, FLOAT)["any"],
    ),
    shared_errors=(mismatches(BYTE, FLOAT)["addmm"],),
    raised_in=r"conv | linear\.py",
    meaning="a raw uint8 image reached a float layer.",
    by_hand=("use the model's image processor, or scale and normalize it yourself, starting with image.float() / 255."),
    left_alone=(
        "the model expects a particular scale and mean, and a plain cast to 0..255 would run and give wrong results."
    ),
    keywords="image pixels byte",
)
