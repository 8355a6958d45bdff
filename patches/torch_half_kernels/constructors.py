"""Makes in float32 what a constructor cannot make in half precision, and rounds it."""

from __future__ import annotations

import torch
from torch import Tensor

from dtype_autofix.authoring import Call, Plan, Repair, casting


def make_in_float32(call: Call) -> Plan | None:
    out, name = call.kwargs.get("out"), call.function.__name__
    half = call.kwargs.get("dtype") or (torch.get_default_dtype() if out is None else out.dtype)
    if half not in casting.HALVES or (out is not None and (not casting.is_plain(out) or out.dtype is not half)):
        return None
    options = {**call.kwargs, "dtype": torch.float32}
    options.pop("requires_grad", None)
    if out is not None:
        options["device"] = options.pop("out").device

    def rounded(result: Tensor) -> Tensor:
        if out is not None and out.shape != result.shape:  # A parameter may be given, and cannot be resized.
            out.resize_(result.shape)
        result = result.to(half) if out is None else out.copy_(result)
        return result.requires_grad_() if call.kwargs.get("requires_grad") else result

    by_hand = f"call {name} with dtype=torch.float32, and cast its result with .to({half})."
    repair = Repair(f"the dtype of {name}, which has no kernel for it", half, torch.float32, by_hand=by_hand)
    if out is None and not call.kwargs.get("requires_grad"):
        repair = repair._replace(cast="{torch}.float32", result_cast="{}.to({dtype})", is_a_mismatch=False)
    return Plan([repair], call=call._replace(kwargs=options), finish=rounded)
