from dtype_autofix.core.registry import Advice
from dtype_autofix.core.wordings import FLOAT, FLOATS_DIFFER

ADVICE = Advice(
    __name__,
    errors=(
        r"input must have the type torch\.",
        r"RNN input dtype \( [\w.]{1,60} \) does not match",
        r"Input and (?: parameter | hidden ) tensors are not the same dtype",
        rf"{FLOAT} did not match {FLOAT}",
        rf"expected dtype {FLOAT} for .\w{{1,60}}. but got dtype",
    ),
    shared_errors=(*FLOATS_DIFFER.values(),),
    meaning="an operator got two float dtypes, and needs one.",
    by_hand="cast the activation to the dtype of the weight that it meets: x.to(weight.dtype).",
    left_alone=(
        "F.linear, F.conv and recurrent layers are not patched. For @ and matmul, set "
        "DTYPE_AUTOFIX_ENABLE=torch_matmul."
    ),
)
