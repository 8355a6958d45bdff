from dtype_autofix.core.registry import Advice
from dtype_autofix.core.wordings import NARROW_IDS, NOT_AN_INDEX

ADVICE = Advice(
    __name__,
    errors=(
        rf"argument \#1 .indices. to have one of the following scalar types (?! {NARROW_IDS} )",
        *NOT_AN_INDEX,
    ),
    meaning=("token ids or indices are floats, often because a whole batch was cast to the model's dtype."),
    by_hand=("keep ids as int64 from the start, and cast only tensors for which is_floating_point() is true."),
    left_alone=(
        "the ids may already be rounded to other tokens: bfloat16 is exact only up to 256, and float16 up to 2048."
    ),
    keywords="indices index embedding",
)
