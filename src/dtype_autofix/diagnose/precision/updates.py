"""Knows an update of the weights. Their shadows start afresh there, or the two runs would part for good."""

from __future__ import annotations

import threading

import torch
from torch import Tensor

from dtype_autofix.core.tensors import base_of
from dtype_autofix.diagnose import places, tags
from dtype_autofix.diagnose.precision.operands import Operands

_weights = tags.Table()
_stepping_threads: set[int] = set()


def note_a_step() -> None:
    _stepping_threads.add(threading.get_ident())


def is_in_a_step() -> bool:
    """The stack is asked, since a step may end in an exception. Its closure is no part of it."""
    if threading.get_ident() not in _stepping_threads:
        return False
    if not places.is_in_an_optimizer():
        _stepping_threads.discard(threading.get_ident())
        return False
    return not places.is_in_a_closure()


def note_weights(operands: list[Tensor]) -> None:
    """By their storage, since an update by hand often goes through `.data`."""
    if torch.is_grad_enabled():
        for base in map(base_of, operands):
            if base.requires_grad and base.is_leaf:
                _weights.set(base, True)


def writes_a_weight(operands: Operands) -> bool:
    return any(map(_weights.get, operands.targets))


def gradients_applied_by(operands: Operands) -> list[Tensor]:
    """An update by hand joins a gradient with something else of its shape. Scaling and clipping do not."""
    gradients = {id(each) for each in operands.tensors if (past := operands.history_of(each)) and past.is_a_gradient}
    if not gradients or torch._C._current_autograd_node() or operands.operator.name in ("cat", "stack"):
        return []
    applied = []
    for row in operands.rows:
        shapes = {each.shape for each in row if id(each) not in gradients and each.is_floating_point()}
        applied += [each for each in row if id(each) in gradients and each.shape in shapes]
    return applied
