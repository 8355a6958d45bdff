"""Finds, in backward, the forward line whose gradient is being computed. It goes by the numbers of autograd's nodes.

Each thread numbers its nodes from 0, and on a GPU a checkpoint makes its nodes on the thread that runs backward.
"""

from __future__ import annotations

import array
from collections.abc import Callable
from threading import get_ident
from typing import Any

import torch

from dtype_autofix.diagnosis.operators import OperatorCall
from dtype_autofix.recording.records import Location

_MOST_NODES = 2**17
_next_node_number = getattr(torch._C._autograd, "_get_sequence_nr", None)
_running_node, _running_pass = torch._C._current_autograd_node, torch._C._current_graph_task_id


def is_in_backward() -> bool:
    """Whether a gradient is being computed. A checkpoint's forward runs inside backward too, but with gradients on."""
    return _running_node() is not None and not torch.is_grad_enabled()


class ForwardLocations:
    def __init__(self, locate: Callable[[OperatorCall], Location]) -> None:
        self._locate = locate
        self._numbers = array.array("q", [-1]) * _MOST_NODES
        self._locations: list[Location | None] = [None] * _MOST_NODES
        self._operators = [""] * _MOST_NODES
        self._recomputed: dict[tuple[int, int], tuple[int, Location]] = {}
        """By thread and number, those made inside backward since the last forward, each with the id of that pass."""
        self._forward_thread: int | None = None
        self._may_collide = False
        self._newest = 0, 0

    def remember(self, call: OperatorCall) -> None:
        """Keep the location of autograd's newest node, which it has made by the time that the mode sees an operator."""
        if not (_next_node_number and call.inputs) or (number := _next_node_number() - 1) < 0:
            return
        if (thread := get_ident()) != self._forward_thread:
            self._may_collide = self._forward_thread is not None
            if _running_node() is not None:
                self._recomputed.setdefault((thread, number), (_running_pass(), self._locate(call)))
                return
            self._forward_thread = thread
        if self._numbers[slot := number % _MOST_NODES] != number or (self._may_collide and self._is_new(number)):
            self._numbers[slot], self._locations[slot] = number, self._locate(call)
            self._operators[slot] = call.operator.name
            if self._recomputed:
                self._recomputed.clear()

    def of_the_running_node(self) -> Location | None:
        if not _next_node_number:
            return None
        number = (node := _running_node())._sequence_nr()
        if (recomputed := self._recomputed.get((get_ident(), number))) and recomputed[0] < _running_pass():
            return recomputed[1]
        if self._numbers[slot := number % _MOST_NODES] != number:
            return None
        return None if self._may_collide and not _is_the_node_of(self._operators[slot], node) else self._locations[slot]

    def _is_new(self, number: int) -> bool:
        """Whether the entry for this number is another thread's."""
        is_new, self._newest = self._newest != (get_ident(), number), (get_ident(), number)
        return is_new


def _is_the_node_of(operator: str, node: Any) -> bool:
    """The node of `nll_loss_forward` is called NllLossBackward0. That of an autograd.Function may have any name."""
    stem = node.name().rpartition(":")[2].partition("Backward")[0].lower()
    return operator.replace("_", "").startswith(stem) or hasattr(node, "_forward_cls")
