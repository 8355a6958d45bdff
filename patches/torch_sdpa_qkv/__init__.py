from types import ModuleType

from dtype_autofix.core.engine import Change
from dtype_autofix.core.registry import Advice, Patch, Releases
from dtype_autofix.intercept.late import deferred
from dtype_autofix.intercept.rules import on_refusal

_FIX = f"{__name__}.fix"
_TABLE = {"nn.functional.scaled_dot_product_attention": "query key value attn_mask"}


def _changes(torch: ModuleType) -> list[Change]:
    will_refuse = deferred("dtype_autofix.numerics.attention", "runs_torchs_kernel")
    return [*on_refusal(torch, _TABLE, deferred(_FIX, "mend_operands"), will_refuse)]


PATCH = Patch(
    summary="Gives attention's query, key and value one dtype.",
    affected={"torch": Releases("2.0")},
    tested={"torch": "2.16.0"},
    targets=("torch",),
    changes=_changes,
    fails_with="query, key, and value to have the same dtype",
    advice=Advice(
        __name__,
        errors=(r"Expected query, key, and value to have the same dtype",),
        meaning=(
            "attention got a query, key and value of different dtypes, often from a cache or a rotary embedding "
            "in float32."
        ),
        by_hand="create the cache in the model's dtype, or cast all three with .to(dtype).",
        left_alone=("float16 with bfloat16 has no single reading, and a cast that would make inf is not made."),
        keywords="query key value cache attention kv",
    ),
)
