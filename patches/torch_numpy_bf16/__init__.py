from types import ModuleType

from dtype_autofix.core.engine import Change
from dtype_autofix.core.registry import Advice, Patch, Releases
from dtype_autofix.intercept.late import deferred
from dtype_autofix.intercept.rules import on_refusal

_FIX = f"{__name__}.fix"


def _changes(torch: ModuleType) -> list[Change]:
    return [*on_refusal(torch, {"Tensor.numpy": "self"}, deferred(_FIX, "as_float32"), spares_fallbacks=True)]


PATCH = Patch(
    summary="Hands NumPy a read-only float32 copy of a bfloat16 tensor.",
    affected={"torch": Releases("2.0")},
    tested={"torch": "2.16.0"},
    targets=("torch",),
    changes=_changes,
    fails_with="unsupported ScalarType BFloat16",
    advice=Advice(
        __name__,
        errors=(r"Got unsupported ScalarType BFloat16",),
        meaning="NumPy has no bfloat16.",
        by_hand="call tensor.float().numpy(), which is exact.",
        left_alone="only plain tensors are converted.",
        keywords="numpy pandas sklearn matplotlib",
    ),
)
