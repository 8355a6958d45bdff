from dtype_autofix.core.registry import Advice
from dtype_autofix.core.wordings import FLOATS_DIFFER, TENSOR_LISTS_DIFFER

ADVICE = Advice(
    __name__,
    errors=(
        r"params, grads, [\w,]{0,60} must have same dtype, device, and layout",
        TENSOR_LISTS_DIFFER,
    ),
    shared_errors=(FLOATS_DIFFER["any"], r"expected dtype [\w:]{1,20} for .end. but got dtype"),
    raised_in=r"in _(?: fused | multi_tensor | single_tensor )_\w{3,9}",
    meaning="an optimizer's step needs one dtype and device for each weight, its gradient and its state.",
    by_hand="give the model its dtype and device first, and then make the optimizer and load its state.",
    left_alone="either the weights or the state may have the dtype that was meant.",
    keywords="fused foreach adam adamw exp avg",
)
