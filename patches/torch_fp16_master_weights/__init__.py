from types import ModuleType

from dtype_autofix.core.engine import Change
from dtype_autofix.core.registry import Advice, Patch, Releases
from dtype_autofix.intercept.late import deferred

_FIX = f"{__name__}.fix"


def _changes(torch: ModuleType) -> list[Change]:
    from dtype_autofix.intercept import optimizers
    from dtype_autofix.numerics import loaded_moments

    is_at_risk = deferred("dtype_autofix.numerics.epsilon", "is_at_risk")
    return [*optimizers.before_update(deferred(_FIX, "make_weights_float32"), is_at_risk), *loaded_moments.changes()]


PATCH = Patch(
    summary="Makes float16 weights float32 before Adam ruins them.",
    affected={"torch": Releases("2.0")},
    tested={"torch": "2.16.0"},
    targets=("torch",),
    changes=_changes,
    fails_with="no longer finite",
    advice=Advice(
        __name__,
        errors=(),
        meaning=(
            "the optimizer divides by an epsilon that is 0 in float16, so the weights become NaN or inf with no error."
        ),
        by_hand="load the model in float32, or call model.float(), and use torch.autocast for speed.",
        left_alone=("weights that FSDP or ZeRO has flattened, and tensor subclasses, cannot be retyped in place."),
        keywords="adam adamw optimizer eps epsilon nan weights",
    ),
)
