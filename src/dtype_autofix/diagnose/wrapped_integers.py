"""Finds arithmetic on 8-bit and 16-bit integers that wraps around. Shifts and bit operations are meant to."""

from __future__ import annotations

import torch
from torch import Tensor

from dtype_autofix.core.events import dtype_name
from dtype_autofix.diagnose import findings, places, tags
from dtype_autofix.diagnose.causes import Cause
from dtype_autofix.diagnose.operators import Step

_SMALL = (torch.uint8, torch.int8, torch.int16)
_ARITHMETIC = (
    "add",
    "sub",
    "rsub",
    "mul",
    "neg",
    "pow",
    "sum",
    "cumsum",
    "dot",
    "mm",
    "bmm",
    "index_add",
    "scatter_add",
)
_BY_HAND = "widen an operand first, as in a.float() - b or a.int() + b."


def look_before(step: Step) -> None:
    if step.inputs[0].dtype in _SMALL and step.operator.name in _ARITHMETIC:
        step.before = step.inputs[0].clone()


def look(step: Step, output: Tensor) -> None:
    for wrap in (tag for tag in step.tags if type(tag) is Cause):
        is_meant = step.operator.name == "where" or output.dtype is torch.int8
        wrap.has_vanished_in(step.operator.name) if is_meant else wrap.tell()
    if output.dtype not in _SMALL or step.operator.name not in _ARITHMETIC:
        return
    exact = step.redo(_SMALL, torch.int64)
    if not isinstance(exact, Tensor) or not (wrapped := exact[exact != output.long()]).numel():
        return
    name, limits = step.operator.name, torch.iinfo(output.dtype)
    message = f"{name} wrapped around in {dtype_name(output.dtype)}, which holds {limits.min} to {limits.max}."
    sizes = f"The true results reach {wrapped[wrapped.abs().argmax()].item()}."
    cause = Cause(findings.Finding("integers_wrapped", name, output.dtype, message, _BY_HAND, sizes))
    if _may_be_meant(step, output):
        tags.put(output, cause)
        cause.wait()
    else:
        cause.tell()


def _may_be_meant(step: Step, output: Tensor) -> bool:
    """As in (packed - 8).to(torch.int8), or where(a > b, a - b, b - a). The next use of the result decides."""
    if step.operator.name != "sub" or output.dtype is not torch.uint8:
        return False
    return len(step.inputs) == 1 or not step.inputs[1].dim() or "where" in places.calling_frame().f_code.co_names
