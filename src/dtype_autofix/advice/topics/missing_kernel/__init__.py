from dtype_autofix.core.registry import Advice
from dtype_autofix.core.wordings import NOT_FLOAT

ADVICE = Advice(
    __name__,
    errors=(
        rf"not implemented for ' (?: Float | Double | {NOT_FLOAT} | UInt | Complex )",
        r"only implemented on integer and Boolean-type tensors",
        r"Promotion for uint16, uint32, uint64 types is not supported",
    ),
    meaning="this operator has no kernel for that dtype on this device.",
    by_hand="run it in a dtype that it has, mostly float32: op(x.float()).",
    left_alone="the right dtype, and whether to cast back, depend on what the result is for.",
    fixes={r"UInt": "widen the unsigned integers with .long(), which is exact below 2**63."},
)
