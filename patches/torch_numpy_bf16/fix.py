"""Hands NumPy, which has no bfloat16, a read-only float32 copy. np.asarray comes through .numpy() too."""

from __future__ import annotations

from types import ModuleType
from typing import Any

import torch

from dtype_autofix import notices
from dtype_autofix.tensors import builtin_wrappers, casting, tracing
from dtype_autofix.wrapping import Change, Function, Wrap

from . import PATCH


def changes(module: ModuleType) -> list[Change]:
    return [Wrap(torch.Tensor, "numpy", _wrap_numpy)]


def _wrap_numpy(original: Function) -> Function:
    examine = tracing.no_frame_of_its_own(_as_float32, host=torch.Tensor.__array__)

    def numpy(self: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return original(self, *args, **kwargs)
        except TypeError:
            array = examine(original, self, args, kwargs)
            if array is None:
                raise
            return array

    return builtin_wrappers.passing_for_builtin(original, numpy, qualified_name="Tensor.numpy")


def _as_float32(original: Function, tensor: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if not casting.is_plain(tensor) or tensor.dtype is not torch.bfloat16:
        return None
    array = original(tensor.float(), *args, **kwargs)
    notices.repairing(PATCH.id, "a tensor that goes to NumPy, as a read-only copy", torch.bfloat16, torch.float32)
    # A write to the copy would never reach the tensor, so it has to raise.
    array.flags.writeable = False
    return array
