"""cuDNN's backward for Hopper makes NaN of a row that is hidden with a finite value, at some lengths."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from dtype_autofix.authoring import Call, has_release, shards, values

from . import BOOL_ROWS_ON_CUDNN, kernels

_FIXED_IN_CUDNN = 92600
_FLOAT16_MIN = -65504.0
_has_hidden_rows = values.LastVerdict()
_kinds_with_hidden_rows: set[tuple[torch.dtype, str]] = set()


def are_fatal(call: Call, dtype: torch.dtype) -> bool:
    query = call.get("query")
    if shards.is_sharded(query):  # The rows would have to be read, and the ranks might disagree.
        return False
    if not (query.requires_grad and torch.is_grad_enabled() and has_the_faulty_kernel(query.device)):
        return False
    if call.get("attn_mask").dtype is torch.bool and not has_release("torch", BOOL_ROWS_ON_CUDNN):
        return False
    length = call.get("key").size(-2)
    # Looking at a symbolic length adds a guard to the graph, so that waits until cuDNN is known to be in use.
    if not isinstance(length, int) and kernels.chosen(call, dtype) != "CUDNN_ATTENTION":
        return False
    return bool(length % 128 == 64) and kernels.chosen(call, dtype) == "CUDNN_ATTENTION"


def has_the_faulty_kernel(device: torch.device) -> bool:
    if device.type != "cuda" or not torch.cuda.is_available():
        return False
    return (torch.backends.cudnn.version() or _FIXED_IN_CUDNN) < _FIXED_IN_CUDNN and _generation(device) == 9


def _generation(device: torch.device) -> int:
    return torch.cuda.get_device_capability(device)[0]


def are_in(mask: Tensor) -> bool:
    """A graph cannot look. It repeats the repair of a warm-up, and otherwise leaves the mask alone."""
    kind = (mask.dtype, str(mask.shape))
    if (found := _has_hidden_rows.of(mask, lambda mask: _rows(mask).any())) is None:
        return kind in _kinds_with_hidden_rows
    _kinds_with_hidden_rows.update([kind] * found)
    return found


def mark_as_safe(mask: Tensor) -> None:
    _has_hidden_rows.keep(mask, False)


def written_as_infinity(mask: Tensor, dtype: torch.dtype) -> Tensor:
    if mask.dtype is torch.bool:
        return torch.zeros_like(mask, dtype=dtype).masked_fill(~mask, -math.inf)
    return mask.masked_fill(_rows(mask), -math.inf)


def _rows(mask: Tensor) -> Tensor:
    if mask.dtype is torch.bool:
        return ~mask.any(-1, keepdim=True)
    highest = mask.amax(-1, keepdim=True)
    # bfloat16's minimum overflows to -inf inside the kernel, and is safe as it is.
    return (highest <= _FLOAT16_MIN) & (highest.float() > -3e38)
