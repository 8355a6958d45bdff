from types import ModuleType
from typing import Any

from dtype_autofix.core.engine import Change
from dtype_autofix.core.registry import Advice, Patch, Releases
from dtype_autofix.intercept.late import deferred
from dtype_autofix.intercept.rules import after

_FIX = f"{__name__}.fix"
FEWEST_TERMS = 1024
"""Fewer terms overflow only if their mean is over 64, which is not worth waiting for the device at every call."""
_TAKE_CLASSES = {
    "_C._nn.cross_entropy_loss": "input target weight reduction ignore_index label_smoothing",
    "_C._nn.nll_loss_nd": "input target weight reduction ignore_index",
}
_OTHERS = """
    _C._nn.mse_loss _C._nn.l1_loss _C._nn.smooth_l1_loss _C._nn.huber_loss _C._nn.soft_margin_loss
    _C._nn.multi_margin_loss _C._nn.multilabel_margin_loss _C._nn.binary_cross_entropy binary_cross_entropy_with_logits
    kl_div poisson_nll_loss hinge_embedding_loss margin_ranking_loss cosine_embedding_loss triplet_margin_loss
"""


def _changes(torch: ModuleType) -> list[Change]:
    from dtype_autofix.intercept import tracing

    def is_large_float16(input: Any = None, *_: Any, **__: Any) -> bool:
        if not (isinstance(input, torch.Tensor) and input.dtype is torch.float16):
            return False
        # Asking a symbolic tensor for its size would add a guard to the graph, and torch.jit.trace would record it.
        return not (tracing.is_symbolic(input) or torch._C._is_tracing()) and input.numel() >= FEWEST_TERMS

    table = {**_TAKE_CLASSES, **dict.fromkeys(_OTHERS.split(), "input target")}
    # From torch 2.6, mse_loss and l1_loss take weights, and then divide one sum by another in Python.
    sums = {"sum": "input"} if tracing.RELEASE >= (2, 6) else {}
    return [
        *after(torch, table, deferred(_FIX, "redo"), when=is_large_float16),
        *after(torch, sums, deferred(_FIX, "redo_sum"), when=is_large_float16),
    ]


PATCH = Patch(
    summary="Redoes in float32 a float16 loss whose sum or count overflows.",
    affected={"torch": Releases("2.0")},
    tested={"torch": "2.16.0"},
    targets=("torch",),
    changes=_changes,
    fails_with="the loss is wrong",
    advice=Advice(
        __name__,
        errors=(),
        meaning="a float16 loss adds up its terms, and counts them, in float16, which ends at 65504.",
        by_hand="take the loss on logits.float().",
        left_alone="a loss over fewer than 1,024 terms is not looked at.",
        keywords="mean zero 0 inf loss nan cross entropy",
    ),
)
