from dtype_autofix.core.registry import Advice
from dtype_autofix.core.wordings import FLOAT, FLOATS_DIFFER, WHOLE, mismatches

ADVICE = Advice(
    __name__,
    errors=(
        *(pattern for name, pattern in mismatches(WHOLE, FLOAT).items() if name != "any"),
        *mismatches(FLOAT, WHOLE).values(),
        r"(?: RNN input dtype \( | input must have the type [\w.]{1,20}? , got type ) torch\. (?: u?int | bool )",
    ),
    shared_errors=(mismatches(WHOLE, FLOAT)["any"], FLOATS_DIFFER["old addmm"]),
    # torch 2.0 names no dtype in a layer's error, so only the call's operands tell it from a mix of floats.
    raised_in=(
        r"(?: linear | rnn\.py ) [^<]{0,200} <int(?:16|32|64)>"
        r"| @ | matmul | einsum | mm \( | linear | conv | rnn\.py | _norm"
    ),
    meaning="integers went into a layer or a product that computes in floats.",
    by_hand="if they are counts or measurements, pass x.float(). If they are ids, send them through an Embedding.",
    left_alone="the integers may be ids, and a cast would then run and give wrong numbers.",
    keywords="long int int64 counts",
)
