from types import ModuleType

from dtype_autofix.core.engine import Change
from dtype_autofix.core.registry import Advice, Patch, Releases
from dtype_autofix.intercept.late import deferred
from dtype_autofix.intercept.rules import on_refusal, spellings

_FIX = f"{__name__}.fix"
_CHOICES = {"where": "condition input other", "Tensor.where": "input condition other"}


def _changes(torch: ModuleType) -> list[Change]:
    # The fill value comes last.
    fills = {
        **spellings(torch, "masked_fill", "input mask value"),
        **spellings(torch, "index_fill scatter", "input dim index value"),
        **spellings(torch, "fill fill_diagonal", "input value"),
        **spellings(torch, "threshold", "input threshold value"),
        **spellings(torch, "clamp clip clamp_min", "input min"),
        "Tensor.__setitem__": "input indices value",
        "Tensor.new_full": "input size fill_value",
        "_C._nn.pad": "input pad mode value",
        "full_like": "input fill_value",
        "full": "size fill_value",
    }
    return [
        *on_refusal(torch, fills, deferred(_FIX, "saturate_fill"), spares_fallbacks=True),
        *on_refusal(torch, _CHOICES, deferred(_FIX, "saturate_branch"), spares_fallbacks=True),
    ]


PATCH = Patch(
    summary="Replaces a fill value such as -1e9 with the half-precision minimum.",
    affected={"torch": Releases("2.0")},
    tested={"torch": "2.16.0"},
    targets=("torch",),
    changes=_changes,
    fails_with="without overflow",
    advice=Advice(
        __name__,
        errors=(r"value cannot be converted to type (?: at | c10 ) :: (?: Half | BFloat16 ) without overflow",),
        meaning="a fill value such as -1e9 does not fit the tensor's dtype. float16 ends at 65504.",
        by_hand=("use torch.finfo(tensor.dtype).min. With -inf, a row that is all padding becomes NaN."),
        left_alone="a positive value may be a real quantity, so only negative ones are replaced.",
        keywords="1e9 masked fill",
    ),
)
