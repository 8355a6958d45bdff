"""Finds float64 that promotion has spread into a large activation of a narrower model."""

from __future__ import annotations

import torch
from torch import Tensor

from dtype_autofix.core.events import dtype_name
from dtype_autofix.diagnosis.checks.base import Check, Result
from dtype_autofix.diagnosis.notes import Notes, Origin
from dtype_autofix.diagnosis.operators import Operator, OperatorCall
from dtype_autofix.recording.findings import FROM_OUT_OF_SIGHT, Float64Spread

_LARGE = 2**16
_NARROW = (torch.float32, torch.bfloat16, torch.float16, torch.complex64)
_WIDE = (torch.float64, torch.complex128)
_MAKING_A_TOTAL = ("zeros", "zeros_like", "new_zeros")


class Float64SpreadCheck(Check):
    def applies_to(self, operator: Operator, dtype: torch.dtype) -> bool:
        return not operator.is_in_place and dtype in (*_NARROW, *_WIDE)

    def after_op(self, call: OperatorCall, result: Result) -> None:
        if not (call.notes and call.notes[0].is_an_activation) and not any(
            map(_is_an_activation, call.inputs, call.notes)
        ):
            return
        result.notes.is_an_activation = True
        if result.tensor.dtype in _WIDE:
            spread = result.notes.float64_origin = self._float64_origin(call, result.tensor)
            if spread and result.tensor.numel() >= _LARGE:
                (_, location, operator, _), narrow = spread
                reached = self.state.location_of(call)
                self.state.report(
                    Float64Spread(location, operator, "float64", dtype_name(narrow), reached, result.tensor.numel())
                )

    def _float64_origin(self, call: OperatorCall, output: Tensor) -> tuple[Origin, torch.dtype] | None:
        """Where the float64 of an activation came from, and the dtype that it replaced. None where it is meant."""
        activations = [pair for pair in zip(call.inputs, call.notes) if _is_an_activation(*pair)]
        if earlier := [notes.float64_origin for tensor, notes in activations if tensor.dtype in _WIDE]:
            return earlier[0] if all(earlier) else None  # Otherwise the user has cast an activation.
        for tensor, notes in zip(call.inputs, call.notes):
            if tensor.dtype in _WIDE and "dtype" not in call.kwargs:
                origin = notes.origin or Origin(tensor.dtype, self.state.location_of(call), FROM_OUT_OF_SIGHT)
                # A total, or a cast of as many values as the result has, is meant to be float64.
                is_a_whole_cast = origin.operator == "to_copy" and tensor.numel() == output.numel()
                is_meant = is_a_whole_cast or origin.operator in _MAKING_A_TOTAL
                return None if is_meant else (origin, activations[0][0].real.dtype)
        return None


def _is_an_activation(tensor: Tensor, notes: Notes) -> bool:
    """Whether a tensor is a weight of a narrower model, or is computed from one."""
    if notes.is_an_activation:
        return True
    is_a_weight = (
        tensor.requires_grad or isinstance(tensor, torch.nn.Parameter) or isinstance(tensor._base, torch.nn.Parameter)
    )
    return is_a_weight and tensor.dtype in _NARROW
