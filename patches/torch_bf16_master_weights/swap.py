"""Puts float32 copies in the place of an optimizer's weights for the length of a step.

The model's own parameters are never retyped, so DDP, FSDP and every view of them go on as they were.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from dtype_autofix.authoring import Function

_COPY = "float32_weight"
"""The copy is kept under this name in the optimizer's state, so that checkpoints hold it."""


class Swap:
    def __init__(self, optimizer: Any) -> None:
        self._state = optimizer.state
        self._places = [
            (group["params"], index, weight)
            for group in optimizer.param_groups
            for index, weight in enumerate(group["params"])
            if weight.dtype is torch.bfloat16 and weight.requires_grad
        ]
        self._copies: list[Tensor] = []
        self._had_a_copy = {id(weight) for weight, state in self._state.items() if _COPY in state}

    def begin(self) -> None:
        # All the memory is taken before anything is swapped, so running out of it leaves the optimizer as it was.
        copies = [self._copy_of(weight) for *_, weight in self._places]
        gradients = [None if weight.grad is None else weight.grad.detach().float() for *_, weight in self._places]
        for *_, weight in self._places:
            state = self._state.get(weight, {})
            state.update({name: value.float() for name, value in state.items() if _is_bfloat16(value)})
        for (weights, index, weight), copy, gradient in zip(self._places, copies, gradients):
            weights[index], copy.grad = copy, gradient
            if weight in self._state:
                self._state[copy] = self._state.pop(weight)
                self._state[copy].pop(_COPY, None)  # An optimizer starts its moments where the state is empty.
        self._copies = copies

    def _copy_of(self, weight: Tensor) -> Tensor:
        copy = self._state.get(weight, {}).get(_COPY)
        if copy is None:
            return weight.detach().float()
        # Where the program has changed a weight since the last step, as by loading or clamping it, that change counts.
        copy = copy.to(weight.device, torch.float32)
        return copy.copy_(torch.where(copy.bfloat16() == weight, copy, weight.detach().float()))

    def end(self) -> None:
        copies, self._copies = self._copies, []
        for (weights, index, weight), copy in zip(self._places, copies):
            weights[index], state = weight, self._state.pop(copy, {})
            was_stepped = copy.grad is not None
            if was_stepped:
                weight.detach().copy_(copy)
            # Adam cannot load a state that has the copy and no moments, so a weight that it never stepped gets none.
            if state or was_stepped or id(weight) in self._had_a_copy:
                self._state[weight], state[_COPY], copy.grad = state, copy, None

    def undone_during(self, closure: Function) -> Function:
        """A closure runs the model, and may call zero_grad, so it has to see the real weights."""

        def run(*args: Any, **kwargs: Any) -> Any:
            self.end()
            try:
                return closure(*args, **kwargs)
            finally:
                self.begin()

        return run


def _is_bfloat16(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dtype is torch.bfloat16
