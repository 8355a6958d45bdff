"""Recognizes an update of the weights. Their shadows start afresh there, or the two runs would part for good."""

from __future__ import annotations

import threading

import torch
from torch import Tensor

from dtype_autofix.core.tensors import base_of
from dtype_autofix.diagnosis.notes import NoteTable
from dtype_autofix.diagnosis.shadows.follower import ShadowedCall
from dtype_autofix.intercept import optimizers


class WeightUpdates:
    def __init__(self, notes: NoteTable) -> None:
        self._notes = notes
        self._stepping_threads: set[int] = set()

    def note_a_step(self) -> None:
        self._stepping_threads.add(threading.get_ident())

    def is_in_a_step(self) -> bool:
        """The stack is asked, since a step may end in an exception. Its closure is no part of it."""
        if threading.get_ident() not in self._stepping_threads:
            return False
        if not optimizers.is_inside_a_step():
            self._stepping_threads.discard(threading.get_ident())
            return False
        return not optimizers.is_inside_a_closure()

    def note_weights(self, operands: list[Tensor]) -> None:
        """Mark the storages of weights, since an update by hand often goes through `.data`."""
        if torch.is_grad_enabled():
            for base in map(base_of, operands):
                if base.requires_grad and base.is_leaf and (notes := self._notes.notes_for(base)):
                    notes.is_a_weight = True

    def writes_a_weight(self, call: ShadowedCall) -> bool:
        return bool(call.written) and any(
            notes and notes.is_a_weight for notes in map(self._notes.notes_for, call.targets())
        )


def gradients_applied_by(call: ShadowedCall) -> list[Tensor]:
    """An update by hand joins a gradient with something else of its shape. Scaling and clipping do not."""
    if torch._C._current_autograd_node() or call.call.operator.name in ("cat", "stack"):
        return []
    gradients = {id(each) for each in call.call.inputs if (past := call.history_of(each)) and past.is_a_gradient}
    applied = []
    for row in call.rows() if gradients else ():
        shapes = {each.shape for each in row if id(each) not in gradients and each.is_floating_point()}
        applied += [each for each in row if id(each) in gradients and each.shape in shapes]
    return applied
