from types import ModuleType

from dtype_autofix.core.engine import Change
from dtype_autofix.core.registry import Advice, Patch, Releases
from dtype_autofix.intercept.late import deferred
from dtype_autofix.intercept.rules import on_refusal

_FIX = f"{__name__}.fix"


def _changes(torch: ModuleType) -> list[Change]:
    from dtype_autofix.numerics import loaded_moments

    scaler = getattr(torch.amp, "GradScaler", torch.cuda.amp.GradScaler)
    return [*on_refusal(scaler, "unscale_", deferred(_FIX, "make_weights_float32")), *loaded_moments.changes()]


PATCH = Patch(
    summary="Makes half-precision trainable weights float32 for a GradScaler.",
    affected={"torch": Releases("2.0")},
    tested={"torch": "2.16.0"},
    targets=("torch",),
    changes=_changes,
    fails_with="Attempting to unscale FP16 gradients",
    advice=Advice(
        __name__,
        errors=(
            r"Attempting to unscale FP16 gradients",
            r"non_finite_check_and_unscale \w{0,60} . not implemented for .BFloat16",
        ),
        meaning=(
            "GradScaler (fp16=True in Trainer) needs float32 trainable weights; autocast is what computes in half "
            "precision."
        ),
        by_hand=(
            "load the model in float32, or set p.data = p.data.float() for each trainable p before wrapping the model."
        ),
        left_alone=("weights that FSDP or ZeRO has flattened, and tensor subclasses, cannot be retyped in place."),
        keywords="gradscaler unscale amp gradients",
    ),
)
