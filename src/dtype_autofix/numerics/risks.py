"""Words what a repair may leave wrong although the cast by hand does the same. Each is empty where there is no risk."""

from __future__ import annotations

import torch

from dtype_autofix.core.events import dtype_name
from dtype_autofix.numerics import casting


def of_ids(dtype: torch.dtype, choices: object) -> str:
    """`choices` is the number of rows or classes that the ids pick from. A symbolic number is not looked at."""
    if dtype not in casting.IDS or type(choices) is not int or choices - 1 <= (highest := torch.iinfo(dtype).max):
        return ""
    return f"{dtype_name(dtype)} ends at {highest:,}, so higher ids among these {choices:,} may have wrapped around"


def of_a_total(dtype: torch.dtype) -> str:
    if dtype in casting.IDS and (highest := torch.iinfo(dtype).max) < 2**16:
        return f"the total is {dtype_name(dtype)}, and wraps around above {highest:,}: keep it in int64"
    if dtype not in casting.HALVES:
        return ""
    limit = int(2 / torch.finfo(dtype).eps)
    return (
        f"the total is {dtype_name(dtype)}, so small terms may be lost and a count stops at {limit}: keep it in float32"
    )
