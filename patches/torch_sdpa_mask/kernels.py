"""Which of attention's kernels torch picks for a call, and what that kernel does with a float32 mask."""

from __future__ import annotations

import torch

from dtype_autofix.authoring import Call, attention, has_release

from . import FLOAT32_ON_CUDNN

_NAMES = {0: "MATH", 1: "FLASH_ATTENTION", 2: "EFFICIENT_ATTENTION", 3: "CUDNN_ATTENTION"}
_FLOAT32_LANES = {"AVX512": 16, "AVX2": 8}


def chosen(call: Call, dtype: torch.dtype) -> str | None:
    """The kernel that torch will pick for this call, once autocast has made its operands `dtype`."""
    device = call.get("query").device.type
    # A fake tensor can be on a GPU that is not there, and asking that GPU's kernel would crash the process.
    if device != "cpu" and not (device == "cuda" and torch.cuda.is_available()):
        return None
    odd = [name for name in attention.OPERANDS if call.get(name).dtype is not dtype]
    asked = call.replace(**{name: call.get(name).to(dtype) for name in odd})
    # Straight to the device's kernel, which reads only metadata. No mode, tracer or vmap gets to see that.
    choose = torch.ops.aten._fused_sdp_choice.default._op_dk
    return _NAMES.get(choose(getattr(torch._C.DispatchKey, device.upper()), *asked.args, **asked.kwargs))


def refuses_float32(call: Call, dtype: torch.dtype) -> bool:
    if has_release("torch", "<2.4"):
        return True
    query = call.get("query")
    return chosen(call, dtype) == "EFFICIENT_ATTENTION" if call.tracer else not query.is_cpu


def refuses_float32_after_a_draw(call: Call, dtype: torch.dtype) -> bool:
    """The memory-efficient kernel takes its dropout seed first, so a second try would drop other scores."""
    return has_release("torch", ">=2.4") and call.get("query").is_cuda and chosen(call, dtype) == "EFFICIENT_ATTENTION"


def misreads_float32(call: Call, dtype: torch.dtype) -> bool:
    """Whether a float32 mask gives wrong numbers, and no error, with operands of another dtype."""
    if has_release("torch", "<2.4"):
        return False
    if dtype is not torch.float64:
        return has_release("torch", FLOAT32_ON_CUDNN) and chosen(call, dtype) == "CUDNN_ATTENTION"
    # Only the vectorized part of a row is misread, so a row that is shorter than one vector is right.
    length, lanes = call.get("key").size(-2), _FLOAT32_LANES.get(torch.backends.cpu.get_cpu_capability(), 4)
    return not (isinstance(length, int) and length < lanes) and chosen(call, dtype) == "FLASH_ATTENTION"
