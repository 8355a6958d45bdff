"""Makes half-precision trainable weights float32 when a GradScaler is about to refuse their gradients."""

from __future__ import annotations

from types import ModuleType
from typing import Any

import torch

from dtype_autofix import notices
from dtype_autofix.tensors import casting, master_weights, probing
from dtype_autofix.wrapping import Change, Function, Wrap

from . import PATCH


def changes(module: ModuleType) -> list[Change]:
    scaler = getattr(torch.amp, "GradScaler", torch.cuda.amp.GradScaler)
    return [Wrap(scaler, "unscale_", _wrap), master_weights.keep_loaded_state()]


def _wrap(original: Function) -> Function:
    def unscale_(self: Any, optimizer: Any) -> Any:
        weights = master_weights.trainable(optimizer, casting.HALVES) if self.is_enabled() else []
        weights = [weight for weight in weights if is_refused(weight.dtype, weight.device)]
        # Whoever replaced _unscale_grads_ has rules of their own, and their program runs as it is.
        is_stock = getattr(self._unscale_grads_, "__module__", "").startswith(("torch.amp.", "torch.cuda.amp."))
        if not is_stock or not any(weight.grad is not None for weight in weights):
            return original(self, optimizer)
        inner = optimizer
        while hasattr(inner, "optimizer"):  # accelerate and Lightning hand over a wrapper.
            inner = inner.optimizer
        if reason := master_weights.obstacle(inner, weights):
            with notices.left_alone(PATCH.id, reason):
                return original(self, optimizer)
        master_weights.upcast(PATCH.id, inner, weights)
        return original(self, optimizer)

    return unscale_


def is_refused(dtype: torch.dtype, device: torch.device) -> bool:
    return dtype is torch.float16 or not _can_unscale(device, dtype)


@probing.probe
def _can_unscale(device: torch.device, dtype: torch.dtype) -> bool:
    """There is a bfloat16 kernel for the CPU, and none for CUDA."""
    found_inf, scale = torch.zeros((), dtype=torch.float32, device=device), torch.ones((), device=device).float()
    gradient = torch.ones(2, dtype=dtype, device=device)
    return probing.runs(torch._amp_foreach_non_finite_check_and_unscale_, [gradient], found_inf, scale)
