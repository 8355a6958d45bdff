"""Autocast's state, which each release of torch asks for in another way."""

from __future__ import annotations

import torch

from dtype_autofix.core.gates import has_release

_TAKES_A_DEVICE = has_release("torch", ">=2.4")


def dtype_on(device_type: str) -> torch.dtype | None:
    """The dtype that autocast lowers to, or None where it is off."""
    if _TAKES_A_DEVICE:
        enabled = torch._C._is_autocast_available(device_type) and torch.is_autocast_enabled(device_type)
        return torch.get_autocast_dtype(device_type) if enabled else None
    if device_type == "cpu":
        return torch.get_autocast_cpu_dtype() if torch.is_autocast_cpu_enabled() else None
    return torch.get_autocast_gpu_dtype() if torch.is_autocast_enabled() else None


def is_on() -> bool:
    """Whether it is on for any device."""
    return torch._C._is_any_autocast_enabled()
