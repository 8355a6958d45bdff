from dtype_autofix.core.registry import Advice

ADVICE = Advice(
    __name__,
    errors=(r"Unexpected floating ScalarType in at::autocast::prioritize",),
    meaning="under autocast, this operator got the half dtype that autocast is not set to.",
    by_hand="cast that operand with .float(), or give autocast the dtype that the tensor has.",
    left_alone="either the tensor or autocast may have the dtype that was meant.",
    keywords="prioritize scalartype cat stack",
)
