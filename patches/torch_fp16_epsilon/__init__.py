from types import ModuleType

from dtype_autofix.core.engine import Change
from dtype_autofix.core.registry import Advice, Patch, Releases
from dtype_autofix.intercept.late import deferred

_FIX = f"{__name__}.fix"


def _changes(torch: ModuleType) -> list[Change]:
    from dtype_autofix.intercept import dispatch, optimizers

    # It runs after any repair, so that it has nothing to say about weights that are float32 by now.
    return [*optimizers.before_update(deferred(_FIX, "warn"), deferred(_FIX, "needs_a_look"), dispatch.AFTER)]


PATCH = Patch(
    summary="Warns where Adam ruins float16 weights that cannot be repaired.",
    affected={"torch": Releases("2.0")},
    tested={"torch": "2.16.0"},
    targets=("torch",),
    changes=_changes,
    fails_with="without a warning",
    only_warns=True,
    advice=Advice(
        __name__,
        errors=(),
        meaning=(
            "the optimizer divides by an epsilon that is 0 in float16, so the weights become NaN or inf with no error."
        ),
        by_hand="load the model in float32, or call model.float(), and use torch.autocast for speed.",
        left_alone=("this patch only warns. torch_fp16_master_weights is the repair."),
    ),
)
