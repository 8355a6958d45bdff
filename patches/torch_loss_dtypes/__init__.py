from types import ModuleType
from typing import Any

from dtype_autofix.core.engine import Change
from dtype_autofix.core.registry import Advice, Patch, Releases
from dtype_autofix.core.wordings import FLOAT, FLOATS_DIFFER, INTEGER
from dtype_autofix.intercept.late import deferred
from dtype_autofix.intercept.rules import after, on_refusal

_FIX, _BACKWARD = f"{__name__}.fix", f"{__name__}.backward"
_LOSSES = {
    "_C._nn.cross_entropy_loss": "input target weight reduction ignore_index",
    "_C._nn.nll_loss_nd": "input target weight reduction ignore_index",
    "_C._nn.multi_margin_loss": "input target p margin weight",
    "_C._nn.binary_cross_entropy": "input target weight",
    "binary_cross_entropy_with_logits": "input target weight pos_weight",
    "_C._nn.mse_loss": "input target",
    "_C._nn.l1_loss": "input target",
    "_C._nn.smooth_l1_loss": "input target",
    "_C._nn.huber_loss": "input target",
    "_C._nn.soft_margin_loss": "input target",
    "_C._nn.multilabel_margin_loss": "input target",
    "kl_div": "input target reduction",
}
_MIXED_UNTIL = {"_C._nn.mse_loss": (2, 12), "_C._nn.huber_loss": (2, 16)}
_NO_FLOAT16_UNTIL = {"_C._nn.mse_loss": (2, 6), "_C._nn.smooth_l1_loss": (2, 10)}


def _changes(torch: ModuleType) -> list[Change]:
    return [
        # Only as much is cast as a person would cast: where mended integers are enough, half logits stay half.
        *on_refusal(torch, _LOSSES, deferred(_FIX, "mend_floats"), deferred(_FIX, "floats_will_be_refused")),
        *on_refusal(torch, _LOSSES, deferred(_FIX, "mend_integers"), deferred(_FIX, "integers_will_be_refused")),
        # This one has no builtin, and its `1 - target` refuses bool.
        *on_refusal(torch.nn.functional, "multilabel_soft_margin_loss", deferred(_FIX, "mend_multi_label_target")),
        *_changes_for_backward(torch),
    ]


def _changes_for_backward(torch: ModuleType) -> list[Change]:
    from dtype_autofix.intercept.tracing import RELEASE

    def are_mixed(input: Any = None, target: Any = None, *_: Any, **__: Any) -> bool:
        return (
            isinstance(input, torch.Tensor)
            and isinstance(target, torch.Tensor)
            and input.dtype is not target.dtype
            and (input.requires_grad or target.requires_grad)
        )

    def has_bool_target(input: Any = None, target: Any = None, *_: Any, **__: Any) -> bool:
        return are_mixed(input, target) and target.dtype is torch.bool

    def is_float16_on_the_cpu(input: Any = None, *_: Any, **__: Any) -> bool:
        return isinstance(input, torch.Tensor) and input.dtype is torch.float16 and input.is_cpu

    mixed, float16 = (
        {path: "input target" for path, release in until.items() if release > RELEASE}
        for until in (_MIXED_UNTIL, _NO_FLOAT16_UNTIL)
    )
    mend_mixed = deferred(_BACKWARD, "mend_mixed")
    return [
        *after(torch, mixed, mend_mixed, when=are_mixed),
        *after(torch, float16, deferred(_BACKWARD, "mend_float16"), when=is_float16_on_the_cpu),
        *after(torch, {"_C._nn.soft_margin_loss": "input target"}, mend_mixed, when=has_bool_target),
    ]


PATCH = Patch(
    summary="Gives a loss its labels and class weights in dtypes that it accepts.",
    affected={"torch": Releases("2.0")},
    tested={"torch": "2.16.0"},
    targets=("torch",),
    changes=_changes,
    fails_with="expected (scalar type|target dtype)",
    advice=Advice(
        __name__,
        errors=(
            r"expected target dtype to be Long",
            rf"expected scalar type Long but found (?: {INTEGER} | {FLOAT} )",
            r"Found dtype \w{1,60} but expected",
            r"Expected floating point type for target with class probabilities",
            r"nll_loss \w{0,60} . not implemented for .(?:Int|Float|Double|Short|Char|Bool)",
            r"result type \w{1,60} can.t be cast to the desired output type (?:Long|Int|Short|Char|Byte|Bool)",
        ),
        shared_errors=(FLOATS_DIFFER["any"], r"Subtraction, the .-. operator, with two bool"),
        raised_in=r"cross_entropy | _loss | kl_div | backward",
        meaning="a loss got labels or class weights of a dtype that it does not take.",
        by_hand=(
            "pass class ids as labels.long(), other targets as labels.float(), and take the loss on logits.float()."
        ),
        left_alone=("float class ids, and multi-label targets other than 0 and 1, have no single reading."),
        keywords="loss labels label crossentropyloss cross entropy bce mse target class weights",
        fixes={
            rf"(?: cross_entropy | nll_loss ) .{{0,400}}? scalar type {FLOAT} but found {FLOAT}": (
                "take the loss on logits.float(), and give it its class weights as weight=weight.float()."
            ),
            rf"Long \w{{0,12}}? ,? but (?: found | got ) {FLOAT}": (
                "keep class ids as int64 from the start. If the targets are quantities, use a loss for regression."
            ),
            r"Long \w{0,12}? ,? but (?: found | got ) | not implemented for": "pass the class ids as labels.long().",
            rf"Found dtype {FLOAT}": "give both operands one dtype, as in loss(prediction.float(), target.float()).",
        },
    ),
)
