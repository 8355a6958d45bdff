from types import ModuleType

from dtype_autofix.core.engine import Change
from dtype_autofix.core.registry import Advice, Patch, Releases
from dtype_autofix.core.wordings import NARROW_IDS, NOT_AN_INDEX
from dtype_autofix.intercept.late import deferred
from dtype_autofix.intercept.rules import on_refusal, spellings

_FIX = f"{__name__}.fix"
_INDEXERS = "gather index_select scatter scatter_add scatter_reduce index_add index_copy index_fill"


def _changes(module: ModuleType) -> list[Change]:
    if module.__name__ == "torch":
        return _changes_to_torch(module)
    from . import generation

    return generation.changes(module)


def _changes_to_torch(torch: ModuleType) -> list[Change]:
    look_ups = {
        **dict.fromkeys(["embedding", "embedding_renorm_"], "weight indices"),
        "nn.functional.one_hot": "indices",
        **spellings(torch, _INDEXERS, "input dim index"),
        **spellings(torch, "take_along_dim", "input indices"),
    }
    widen, widen_bags, widen_labels = (deferred(_FIX, name) for name in ("widen", "widen_bags", "widen_labels"))
    return [
        *on_refusal(torch, look_ups, widen, spares_fallbacks=True),
        # Not its builtin: this function computes the offsets in the dtype of the ids, where they fail or wrap around.
        *on_refusal(torch.nn.functional, "embedding_bag", widen_bags, spares_fallbacks=True),
        *on_refusal(torch, {"_C._nn.pad": "input pad mode value"}, widen_labels, spares_fallbacks=True),
    ]


PATCH = Patch(
    summary="Widens ids in a narrow or unsigned integer dtype to int64.",
    affected={"torch": Releases("2.0")},
    tested={"torch": "2.16.0"},
    targets=("torch", "transformers.generation.utils"),
    changes=_changes,
    fails_with="'indices' to have one of",
    advice=Advice(
        __name__,
        errors=(rf"scalar types {NARROW_IDS}",),
        meaning="ids are stored in an integer dtype that this operator does not take.",
        by_hand="pass ids.long(), which is exact.",
        left_alone="ids are widened for embeddings, gather and losses. Indexing with [] is too frequent to be wrapped.",
        keywords="uint16 uint32 int16 unsigned embedding token",
        shared_errors=NOT_AN_INDEX,
        raised_in=r"< (?: int8 | int16 | int32 | uint16 | uint32 | uint64 ) >",
    ),
)
