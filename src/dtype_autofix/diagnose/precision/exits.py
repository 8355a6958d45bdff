"""The places where numbers leave torch, or leave a model. `item` and its kin are operators, and need no hook."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from dtype_autofix.core.tensors import tensors_in
from dtype_autofix.diagnose import findings
from dtype_autofix.diagnose.operators import is_plain
from dtype_autofix.diagnose.precision import ledger, twins, updates
from dtype_autofix.source import layers, stack

_DEEPEST = 4


def _fields(value: Any, name: str = "", depth: int = 0) -> Iterator[tuple[str, Tensor]]:
    if is_plain(value):
        yield name, value.detach()
    elif depth < _DEEPEST:
        for key, item in _items(value):
            yield from _fields(item, name or (key if isinstance(key, str) else ""), depth + 1)


def _items(value: Any) -> list[tuple[Any, Any]]:
    if isinstance(value, Mapping):
        return list(value.items())
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [(field.name, getattr(value, field.name, None)) for field in dataclasses.fields(value)]
    return list(zip(getattr(value, "_fields", range(len(value))), value)) if isinstance(value, (list, tuple)) else []


def at_a_read(what: str, value: Any) -> None:
    if not updates.is_in_a_step():
        ledger.read((tensor for _, tensor in _fields(value)), what)


def at_a_layers_end(layer: Any, output: Any) -> None:
    """Only the outermost counts. The stack tells which that is, also after a forward that ended in an exception."""
    calls = (frame for frame in stack.frames() if frame.f_code.co_name == layers.CALL)
    call = next(calls, None)
    if call is None or next(calls, None) or torch._C._current_autograd_node():
        return
    mask = stack.variables_of(call).get("kwargs", {}).get("attention_mask")
    for name, tensor in _fields(output):
        is_padded = is_plain(mask) and mask.dim() == 2 and tensor.dim() > 2 and tensor.shape[:2] == mask.shape
        kept = mask.to(tensor.device) != 0 if is_padded else None
        ledger.read([tensor], f"the {name or 'output'} of {type(layer).__name__}", kept)


def at_backward(losses: Any) -> None:
    if not torch._C._current_autograd_node():  # A checkpoint calls backward too.
        ledger.judge_gradients()
        ledger.read((loss for _, loss in _fields(losses)), "the loss")


def at_a_step(optimizer: Any) -> None:
    gradients = [weight.grad for group in optimizer.param_groups for weight in group["params"]]
    ledger.gather_gradients((each.detach() for each in gradients if is_plain(each)), "the gradients")
    ledger.judge_gradients()
    updates.note_a_step()


def at_a_collective(args: Any) -> None:
    """Other ranks' shadows are not sent along, so these end here."""
    tensors = [each for each in tensors_in(args) if is_plain(each) and twins.of(each)]
    if torch._C._current_autograd_node():
        ledger.gather_gradients(tensors, "a rank's gradients")
    else:
        ledger.read(tensors, "what a rank sends")
    for tensor in tensors:
        findings.cannot_watch("the precision of what collectives return")
        twins.drop(tensor)
