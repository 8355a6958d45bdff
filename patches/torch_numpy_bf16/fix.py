"""Hands NumPy, which has no bfloat16, a read-only float32 copy. np.asarray comes through .numpy() too."""

from __future__ import annotations

from types import ModuleType
from typing import Any

import torch

from dtype_autofix.authoring import Call, Change, Plan, Repair, casting, on_refusal


def changes(module: ModuleType) -> list[Change]:
    return [on_refusal(torch, {"Tensor.numpy": "self"}, _as_float32, skip_if_caught=True)]


def _as_float32(call: Call) -> Plan | None:
    tensor = call.get("self")
    if not casting.is_plain(tensor) or tensor.dtype is not torch.bfloat16:
        return None
    repair = Repair("a tensor that goes to NumPy, as a read-only copy", torch.bfloat16, torch.float32, cast=".float()")
    return Plan([repair], replayed_casts={"self": casting.to(torch.float32)}, finish=_read_only)


def _read_only(array: Any) -> Any:
    """A write to the copy would never reach the tensor, so it has to raise."""
    array.flags.writeable = False
    return array
