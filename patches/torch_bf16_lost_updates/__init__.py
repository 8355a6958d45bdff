from types import ModuleType

from dtype_autofix.core.engine import Change
from dtype_autofix.core.registry import Advice, Patch, Releases
from dtype_autofix.intercept.late import deferred

_FIX = f"{__name__}.fix"


def _changes(torch: ModuleType) -> list[Change]:
    from dtype_autofix.intercept import optimizers

    return [
        *optimizers.before_update(deferred(_FIX, "take_sample"), when=deferred(_FIX, "awaits_its_verdict")),
        *optimizers.after_step(deferred(_FIX, "judge_sample"), when=deferred(_FIX, "is_being_measured")),
    ]


PATCH = Patch(
    summary="Warns where most updates to bfloat16 weights are rounded away.",
    affected={"torch": Releases("2.0")},
    tested={"torch": "2.16.0"},
    targets=("torch",),
    changes=_changes,
    fails_with="without a warning",
    only_warns=True,
    advice=Advice(
        __name__,
        errors=(),
        meaning="an update that is under 1/256 of a bfloat16 weight can be rounded away.",
        by_hand="load the model in float32 and train under torch.autocast (bf16=True in Trainer).",
        left_alone="some people choose pure bfloat16, so this patch only warns.",
        keywords="updates learning rate not loss decreasing stuck finetuning",
    ),
)
