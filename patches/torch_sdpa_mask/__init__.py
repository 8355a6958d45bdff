from types import ModuleType
from typing import Any

from dtype_autofix.core.engine import Change
from dtype_autofix.core.registry import Advice, Patch, Releases
from dtype_autofix.intercept.late import deferred
from dtype_autofix.intercept.rules import before, on_refusal

FLOAT32_ON_CUDNN = "float32 masks on cuDNN"
BOOL_ROWS_ON_CUDNN = "rows of False on cuDNN"

_FIX = f"{__name__}.fix"
_TABLE = {"nn.functional.scaled_dot_product_attention": "query key value attn_mask"}


def _changes(torch: ModuleType) -> list[Change]:
    def may_be_misread(
        query: Any = None, key: Any = None, value: Any = None, attn_mask: Any = None, *_: Any, **__: Any
    ) -> bool:
        if not (isinstance(attn_mask, torch.Tensor) and isinstance(query, torch.Tensor)):
            return False
        if attn_mask.dtype is torch.float32 and query.dtype is not torch.float32:
            return query.is_cuda or query.dtype is torch.float64
        return query.is_cuda and query.requires_grad

    return [
        *on_refusal(torch, _TABLE, deferred(_FIX, "mend_refused_mask"), deferred(_FIX, "will_be_refused")),
        *before(torch, _TABLE, deferred(_FIX, "mend_misread_mask"), when=may_be_misread, given="attn_mask"),
    ]


PATCH = Patch(
    summary="Casts an attention mask to a dtype that the kernel reads correctly.",
    affected={"torch": Releases("2.0")},
    tested={"torch": "2.16.0"},
    targets=("torch",),
    changes=_changes,
    fails_with="attn_mask dtype",
    links=("https://github.com/pytorch/pytorch/issues/196678",),
    parts={
        "masks that torch refuses": {},
        "float32 masks with float64 queries": {"torch": Releases("2.4")},
        FLOAT32_ON_CUDNN: {"torch": Releases("2.4", before="2.14")},
        BOOL_ROWS_ON_CUDNN: {"torch": Releases(before="2.12")},  # Later releases write False as -inf themselves.
    },
    advice=Advice(
        __name__,
        errors=(
            r"Expected attn_mask dtype to be bool",
            r"invalid dtype for bias",
        ),
        meaning=(
            "scaled_dot_product_attention takes a bool mask (True attends) or an additive one in the query's dtype."
        ),
        by_hand=("pass mask.bool() for ones and zeros, or mask.to(query.dtype) for an additive mask."),
        left_alone=(
            "an integer mask is read only if it is ones and zeros with a 1 in it, or additive. The -1 and -2 that "
            "~mask and mask - 1 make are neither."
        ),
        keywords="attention mask sdpa cudnn scaled dot product padding attn",
    ),
)
