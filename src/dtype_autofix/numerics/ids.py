"""Declines ids whose dtype is too narrow for what they pick from."""

from __future__ import annotations

from typing import Any

import torch

from dtype_autofix.core.events import dtype_name
from dtype_autofix.intercept.calls import Decline
from dtype_autofix.numerics import casting

STORE_THEM_WIDER = "store the ids in int32 or int64 from the start. Casting them now cannot bring the high ones back."


def require_room(dtype: torch.dtype, choices: Any) -> None:
    """`choices` is the number of rows or classes that the ids pick from, or None where that is not known."""
    if dtype in casting.IDS and choices is not None and choices - 1 > (highest := torch.iinfo(dtype).max):
        raise Decline(
            f"{dtype_name(dtype)} ends at {highest:,}, so higher ids among these {int(choices):,} have wrapped around.",
            STORE_THEM_WIDER,
        )
