"""Which mixes of dtypes each kind of layer rejects. torch accepts some, such as a float32 norm on half input."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from dtype_autofix.tensors import probing

# Each takes an input and a weight of shape (2, 2, 2).
_OPERATIONS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "linear": lambda x, weight: torch.nn.functional.linear(x, weight[0]),
    "addmm": lambda x, weight: torch.addmm(weight[0, 0], x[0], weight[0]),
    "conv": lambda x, weight: torch.conv1d(x, weight),
    "conv_transpose": lambda x, weight: torch.conv_transpose1d(x, weight),
    "layer_norm": lambda x, weight: torch.layer_norm(x, (2,), *weight[0]),
    "rms_norm": lambda x, weight: torch.rms_norm(x, (2,), weight[0, 0]),
    "group_norm": lambda x, weight: torch.group_norm(x, 1, *weight[0]),
    "batch_norm": lambda x, weight: torch.batch_norm(x, *weight[0], *weight[1], False, 0.1, 1e-5, True),
    "instance_norm": lambda x, weight: torch.instance_norm(x, *weight[0], None, None, True, 0.1, 1e-5, True),
}


@probing.probe
def needs_cast(device: torch.device, operation: str, input_dtype: torch.dtype, weight_dtype: torch.dtype) -> bool:
    """True if torch rejects the mix, and would not reject the weight's dtype alone."""
    x, weight = (torch.ones(2, 2, 2, dtype=dtype, device=device) for dtype in (input_dtype, weight_dtype))
    return not probing.runs(_OPERATIONS[operation], x, weight) and probing.runs(_OPERATIONS[operation], weight, weight)
