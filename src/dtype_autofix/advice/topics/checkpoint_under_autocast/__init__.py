from __future__ import annotations

import traceback
from collections.abc import Mapping
from typing import Any

from dtype_autofix.core.registry import Advice


def _ran_with_autocasts_cache(error: BaseException, operands: Mapping[str, Any]) -> bool:
    """These messages have other causes too. A checkpoint keeps autocast's settings for its rerun."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        checkpoint = frame.f_locals.get("frame") if frame.f_code.co_name == "unpack_hook" else None
        if rerun := getattr(checkpoint, "recompute_fn", None):
            cells = zip(rerun.__code__.co_freevars, rerun.__closure__)
            settings = [cell.cell_contents or {} for name, cell in cells if name.endswith("autocast_kwargs")]
            return any(each.get("enabled") and each.get("cache_enabled") for each in settings)
    return False


ADVICE = Advice(
    __name__,
    errors=(
        r"encountered during backward but not found in storage",
        r"Recomputed values for the following tensors have different metadata",
        r"A different number of tensors was saved during the original forward",
    ),
    meaning=(
        "a checkpoint's rerun differs from its forward. Under autocast, the usual cause is that the forward found a "
        "weight's cast in autocast's cache, and the rerun made it anew."
    ),
    by_hand="pass cache_enabled=False to torch.autocast. If the error stays, the function itself differs between runs.",
    left_alone="the forward has already run by the time that the difference shows.",
    applies=_ran_with_autocasts_cache,
    keywords="checkpointing recomputed recompute selective cache enabled",
)
