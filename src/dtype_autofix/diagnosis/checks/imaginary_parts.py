"""Finds the cast that makes a complex weight real. torch's one warning names a file of its own."""

from __future__ import annotations

import gc

import torch

from dtype_autofix.core.events import dtype_name
from dtype_autofix.core.tensors import base_of
from dtype_autofix.diagnosis import operators
from dtype_autofix.diagnosis.checks.base import Check, Result
from dtype_autofix.diagnosis.notes import address_of
from dtype_autofix.diagnosis.operators import Operator, OperatorCall
from dtype_autofix.diagnosis.plain_tensors import is_plain
from dtype_autofix.recording.findings import ImaginaryPartDropped


class ImaginaryPartCheck(Check):
    def applies_to(self, operator: Operator, dtype: torch.dtype) -> bool:
        return operator.name in operators.CASTS and dtype.is_floating_point

    def after_op(self, call: OperatorCall, result: Result) -> None:
        if not call.inputs or not (source := call.inputs[-1]).is_complex():
            return
        if not torch.view_as_real(source.conj() if source.is_conj() else source)[..., 1].any():
            return
        location, name, real_dtype = self.facts_of(call, result)
        if not any([recorder.is_new((type(self), location, source.shape)) for recorder in self.state.recorders]):  # noqa: C419
            return
        weight = _name_of_the_weight({notes.address for notes in call.notes})
        if weight or any(isinstance(base_of(each), torch.nn.Parameter) for each in call.inputs):
            self.state.report(ImaginaryPartDropped(location, name, dtype_name(source.dtype), real_dtype, weight))


def _name_of_the_weight(addresses: set[int]) -> str:
    """A buffer, `.data` and an entry of a state dict look like any tensor, so all layers are searched. That is slow."""
    for layer in (each for each in gc.get_objects() if issubclass(type(each), torch.nn.Module)):
        for name, member in {**vars(layer).get("_parameters", {}), **vars(layer).get("_buffers", {})}.items():
            if is_plain(member) and address_of(member) in addresses:
                return f"{type(layer).__name__}.{name}"
    return ""
