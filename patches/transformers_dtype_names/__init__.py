from collections.abc import Iterable
from types import ModuleType

from dtype_autofix.core import gates
from dtype_autofix.core.engine import Change
from dtype_autofix.core.registry import Advice, Patch, Releases


def knows_dtype_keyword() -> bool:
    return gates.in_range(gates.installed_version("transformers") or gates.UNKNOWN, Releases("4.56"))


def _changes(module: ModuleType) -> Iterable[Change]:
    if module.__name__ == "torch" and knows_dtype_keyword():
        return ()
    from . import fix

    return fix.changes(module)


PATCH = Patch(
    summary="Reads dtype names, and the dtype= keyword on older transformers.",
    affected={"transformers": Releases("4.9")},
    tested={"transformers": "5.27.1"},
    targets=("transformers.modeling_utils", "transformers.configuration_utils", "transformers.pipelines", "torch"),
    changes=_changes,
    fails_with=r"torch\.dtype|torch\.bfloat16|is_floating_point",
    advice=Advice(
        __name__,
        errors=(
            r"__init__\(\) got an unexpected keyword argument .dtype",
            r"dtype. (?: can be one of | can be either | provided as a .str. can only be )",
            r"module .torch. has no attribute .torch\.",
            r".str. object has no attribute .is_floating_point",
            r"invalid dtype object: only floating-point types are supported as the default type",
            r"model_kwargs. are not used by the model: \[.dtype",
        ),
        meaning=("transformers got a dtype under a name or a keyword that this release does not know."),
        by_hand=(
            "pass a torch.dtype such as torch.bfloat16, as torch_dtype= before transformers 4.56 and as dtype= after."
        ),
        left_alone=("short forms such as 'bf16' are not guessed, nor is a choice made between two different dtypes."),
    ),
)
