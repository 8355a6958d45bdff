from types import ModuleType
from typing import Any

from dtype_autofix.core.engine import Change
from dtype_autofix.core.registry import Advice, Patch, Releases
from dtype_autofix.intercept.late import deferred
from dtype_autofix.intercept.rules import after, spellings

_FIX = f"{__name__}.fix"


def _changes(torch: ModuleType) -> list[Change]:
    def is_float16_on_the_cpu(input: Any = None, *_: Any, **__: Any) -> bool:
        return isinstance(input, torch.Tensor) and input.dtype is torch.float16 and input.is_cpu

    table = spellings(torch, "multinomial", "input num_samples replacement")
    return [*after(torch, table, deferred(_FIX, "draw_again"), when=is_float16_on_the_cpu)]


PATCH = Patch(
    summary="Redraws a token of probability 0 that float16 sampling has picked.",
    affected={"torch": Releases("2.1", before="2.16")},
    tested={"torch": "2.16.0"},
    targets=("torch",),
    changes=_changes,
    fails_with="probability 0",
    links=("https://github.com/pytorch/pytorch/issues/192812",),
    advice=Advice(
        __name__,
        errors=(),
        meaning="on the CPU, multinomial now and then picks a category of probability 0 from float16 probabilities.",
        by_hand="sample from probabilities.float().",
        left_alone="only plain tensors on the CPU are looked at.",
        keywords="multinomial sampling banned token",
    ),
)
