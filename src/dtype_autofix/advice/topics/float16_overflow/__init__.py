from collections.abc import Mapping
from typing import Any

from dtype_autofix.core.events import dtype_name
from dtype_autofix.core.registry import Advice


def _may_hold_nan(error: BaseException, operands: Mapping[str, Any]) -> bool:
    """multinomial says the same of negative numbers. A GPU cannot be read once its assertion has failed."""
    floats = [each for each in operands.values() if each.is_floating_point()]
    # Where it has no wrapper, only the statement's variables are known. Finite ones in float16 may have overflowed.
    if not floats or ("input" not in operands and any(dtype_name(each.dtype) == "float16" for each in floats)):
        return True
    return not all(each.is_cpu and each.isfinite().all() for each in floats)


ADVICE = Advice(
    __name__,
    errors=(
        r"probability tensor contains either .? inf",
        r"Current loss scale already at minimum",
        r"Minimum loss scale reached",
        r"Function . \w{1,60} . returned nan values",
        r"total norm of order [\w.]{1,9} for gradients from .parameters. is non-finite",
    ),
    meaning="the numbers became NaN or inf before this call. In float16, the usual cause is an overflow past 65504.",
    by_hand="run `dtype-autofix diagnose -- python ...` to find the line. Then use bfloat16 or float32 there.",
    left_alone="the values were lost at an earlier line, and replacing them would hide that.",
    applies=_may_hold_nan,
    keywords="nan inf overflow overflows loss losses logits output outputs probability probabilities sampling generate",
)
