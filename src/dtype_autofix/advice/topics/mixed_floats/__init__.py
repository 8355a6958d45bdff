from dtype_autofix.core.registry import Advice
from dtype_autofix.core.wordings import FLOATS_DIFFER

ADVICE = Advice(
    __name__,
    errors=(),
    shared_errors=(*FLOATS_DIFFER.values(),),
    meaning="an operator got two float dtypes, and needs one.",
    by_hand="cast the activation to the dtype of the weight that it meets: x.to(weight.dtype).",
    left_alone="the call is inside TorchScript or C++, is on a tensor subclass, or mixes float16 with bfloat16.",
)
