"""Gives a loss its labels and weights in dtypes that it accepts. The module forms call these functions too."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from dtype_autofix import callsites, notices
from dtype_autofix.tensors import casting, tracing
from dtype_autofix.tensors.calls import Call
from dtype_autofix.wrapping import Change, Function, Wrap, passing_for

from . import PATCH, rules

ID = PATCH.id


def changes(module: ModuleType) -> Iterator[Change]:
    for loss in rules.LOSSES:
        yield Wrap(F, loss, functools.partial(_wrap, loss))


def _wrap(loss: str, original: Function) -> Function:
    names = tuple(inspect.signature(original).parameters)
    operands = tuple(name for name in names if name in rules.OPERANDS)
    examine = tracing.no_frame_of_its_own(_examine, host=original)
    plain, long, takes_ids = Tensor, torch.int64, loss in rules.CLASS_IDS

    def compute(*args: Any, **kwargs: Any) -> Any:
        if len(args) == 2 and kwargs.get("weight") is None and kwargs.get("pos_weight") is None:
            input, target = args
            if (type(input) is plain and type(target) is plain) and (
                target.dtype is long and target.dim() < input.dim() if takes_ids else target.dtype is input.dtype
            ):
                return original(*args, **kwargs)
        call = examine(loss, names, operands, args, kwargs)
        return original(*args, **kwargs) if call is None else call.run(original)

    return passing_for(original, compute)


def _examine(
    loss: str, names: tuple[str, ...], operands: tuple[str, ...], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Call | None:
    call = Call(names, args, kwargs)
    present = [name for name in operands if call.get(name) is not None]
    tensors = [call.get(name) for name in present]
    for tensor in tensors:
        if not casting.is_plain(tensor):
            return None
    if "input" not in present or "target" not in present or not casting.is_float(call.get("input")):
        return None
    description: list[Any] = []
    for name, tensor in zip(present, tensors):
        description += [name, tensor.dtype, tensor.dim(), tensor.requires_grad and torch.is_grad_enabled()]
    plan = rules.plan(tensors[0].device, loss, *description)
    if plan:
        _mend(call, loss, present, plan[0], plan[1:])
        return call
    return None


def _mend(call: Call, loss: str, names: list[str], same_forward: bool, dtypes: tuple[torch.dtype, ...]) -> None:
    target, doubt = rules.checked_target(loss, call.get("input"), call.get("target"))
    if target is None:
        call.refuse(ID, doubt)
        return
    call.set("target", target)
    changed = [(name, dtype) for name, dtype in zip(names, dtypes) if call.get(name).dtype is not dtype]
    mended = [casting.cast(call.get(name), dtype) for name, dtype in changed]
    for tensor in mended:
        if tensor is None:
            call.refuse(ID, casting.TOO_LARGE)
            return
    for (name, dtype), tensor in zip(changed, mended):
        found = call.get(name).dtype
        repair = (ID, "a loss's " + name, found, dtype, casting.loses_precision(found, dtype))
        call.set(name, tensor)
        if same_forward and not tracing.values_are_hidden(call.get("input")) and call.get("input").requires_grad:
            call.set("input", _announcing_in_backward(call.get("input"), repair))
        else:
            notices.repairing(*repair)


def _announcing_in_backward(tensor: Tensor, repair: tuple[Any, ...]) -> Tensor:
    """Some losses fail only in backward. A program that never calls it meets no fault, and hears nothing."""
    site = callsites.innermost()

    def announce(gradient: Tensor) -> None:
        notices.repairing(*repair, site)  # type: ignore[call-arg]

    view = tensor.view_as(tensor)
    view.register_hook(announce)
    return view
