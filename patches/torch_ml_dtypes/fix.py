"""Hands torch a NumPy array of `ml_dtypes.bfloat16` as a tensor over the same bits."""

from __future__ import annotations

import sys
from types import ModuleType
from typing import Any

import torch

from dtype_autofix.authoring import Call, Change, Plan, Repair, on_refusal

from . import PATCH

_REPAIR = Repair("a NumPy array", "ml_dtypes.bfloat16", torch.bfloat16, by_hand=PATCH.advice.by_hand)


def changes(module: ModuleType) -> list[Change]:
    table = {"from_numpy": "data", "as_tensor": "data", "tensor": "data", "asarray": "obj"}
    return [on_refusal(torch, table, _view_as_a_tensor)]


def _view_as_a_tensor(call: Call) -> Plan | None:
    if "ml_dtypes" not in sys.modules or not _is_bfloat16(data := call.get(call.names[0])):
        return None
    import numpy

    # An array is not copied, so a tensor shares its memory just where it would for float32.
    bits = Call(torch.from_numpy, (numpy.asarray(data).view(numpy.int16),), {})
    if call.function.__name__ == "from_numpy":
        is_an_array = isinstance(data, numpy.ndarray)
        return Plan([_REPAIR], call=bits, finish=lambda tensor: tensor.view(torch.bfloat16)) if is_an_array else None
    tensor = bits.run().view(torch.bfloat16)
    if call.function.__name__ == "tensor":  # It would warn of a tensor as its data.
        options = {name: value for name, value in call.kwargs.items() if name not in ("data", "pin_memory")}
        pin = torch.Tensor.pin_memory if call.kwargs.get("pin_memory") else None
        return Plan([_REPAIR], call=Call(torch.asarray, (tensor,), {**options, "copy": True}), finish=pin)
    return Plan([_REPAIR], call=call.replace({call.names[0]: tensor}))


def _is_bfloat16(data: Any) -> bool:
    """An array, a scalar, or lists of those."""
    if type(data) in (list, tuple):
        return bool(data) and all(map(_is_bfloat16, data))
    numpy = sys.modules["numpy"]
    return isinstance(data, (numpy.ndarray, numpy.generic)) and data.dtype == sys.modules["ml_dtypes"].bfloat16
