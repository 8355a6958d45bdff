from dtype_autofix.core.registry import Advice
from dtype_autofix.core.wordings import FLOAT, INTEGER, writes

ADVICE = Advice(
    __name__,
    errors=(
        *writes(INTEGER, rf"(?: {FLOAT} | Complex )"),
        rf"result type \w{{1,60}} can.t be cast to the desired output type {INTEGER}",
    ),
    meaning=("values of another dtype were written into an integer tensor, which cannot hold fractions."),
    by_hand=(
        "make the destination float, as in zeros_like(x, dtype=torch.float32), or round the source and call .long()."
    ),
    left_alone=("either tensor may be the wrong one, and a cast would silently drop the fractions."),
)
