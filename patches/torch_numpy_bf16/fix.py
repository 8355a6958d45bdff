"""Hands NumPy, which has no bfloat16, a read-only float32 copy. np.asarray comes through .numpy() too."""

from __future__ import annotations

from types import ModuleType
from typing import Any

import torch

from dtype_autofix.authoring import Call, Change, Plan, Repair, casting, on_refusal


def changes(module: ModuleType) -> list[Change]:
    return [on_refusal(torch, {"Tensor.numpy": "self"}, _as_float32)]


def _as_float32(call: Call) -> Plan | None:
    tensor = call.get("self")
    if not casting.is_plain(tensor) or tensor.dtype is not torch.bfloat16:
        return None
    from dtype_autofix.authoring import view_copies  # A healthy program does not pay for this import.

    view_copies.require_unnoticed(tensor, is_an_array=True)
    subject = "a tensor that goes to NumPy, as a read-only copy"
    repair = Repair(subject, torch.bfloat16, torch.float32, is_a_mismatch=False)
    # No replay: a helper's next caller may use the array in another way.
    return Plan([repair], call=call.replace(self=tensor.float()), finish=_read_only)


def _read_only(array: Any) -> Any:
    """A write to the copy would never reach the tensor, so it has to raise."""
    array.flags.writeable = False
    return array
