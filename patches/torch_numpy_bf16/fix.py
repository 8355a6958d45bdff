"""Hands NumPy, which has no bfloat16, a read-only float32 copy. np.asarray comes through .numpy() too."""

from __future__ import annotations

from types import ModuleType
from typing import Any

import torch

from dtype_autofix.authoring import Call, Change, Decline, Plan, Repair, casting, expressions, on_refusal, statements

from . import uses

_AS_BYTES = (
    "the array is taken as bytes, and those of a float32 copy are not the tensor's. Use .view(torch.int16).numpy() for "
    "the tensor's own bytes, or .float().numpy() if the reader expects float32."
)


def changes(module: ModuleType) -> list[Change]:
    return [on_refusal(torch, {"Tensor.numpy": "self"}, _as_float32)]


def _as_float32(call: Call) -> Plan | None:
    tensor = call.get("self")
    if not casting.is_plain(tensor) or tensor.dtype is not torch.bfloat16:
        return None
    if uses.takes_the_bytes(expressions.running_in(statements.calling_statement())):
        raise Decline(_AS_BYTES)
    subject = "a tensor that goes to NumPy, as a read-only copy"
    repair = Repair(subject, torch.bfloat16, torch.float32, is_a_mismatch=False)
    return Plan([repair], replayed_casts={"self": casting.to(torch.float32)}, finish=_read_only)


def _read_only(array: Any) -> Any:
    """A write to the copy would never reach the tensor, so it has to raise."""
    array.flags.writeable = False
    return array
