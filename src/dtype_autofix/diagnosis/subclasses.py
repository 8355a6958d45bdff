"""Builds subclasses of `Tensor` outside the mode. torch cannot change the class of a tensor that a mode has seen."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from dtype_autofix.context import dynamo
from dtype_autofix.core.gates import has_release
from dtype_autofix.diagnosis import mode
from dtype_autofix.intercept.calls import BEFORE, Plan
from dtype_autofix.recording.session import Session
from dtype_autofix.source import stack

_KNOW_IT_BY_IDENTITY = ("torch._dynamo", "torch.overrides")


class SubclassConstructors:
    """While a session is open, this descriptor stands in for `Tensor.__new__`, which `Tensor` otherwise inherits."""

    def __init__(self, session: Session) -> None:
        self._original, self._is_open = torch.Tensor.__new__, True
        self._outside_the_mode = _outside_the_mode(self._original)
        self._install()
        session.on_close(self._close)
        if has_release("torch", "<2.5"):
            session.replace(torch.Tensor, "_make_subclass", _outside_the_mode(torch.Tensor._make_subclass))
            session.add(torch.Tensor, "as_subclass", BEFORE, lambda call: Plan(cleanup=mode.leave()))

    @dynamo.skip_frames_of
    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self._outside_the_mode if dynamo.call_without_dynamo(_is_needed_by_the_caller) else self._original

    def pause(self) -> Callable[[], None]:
        """Dynamo looks into the class's dictionary, as it compiles and in its guards."""
        if vars(torch.Tensor).get("__new__") is not self:
            return lambda: None
        del torch.Tensor.__new__
        return self._install

    def _install(self) -> None:
        if self._is_open and "__new__" not in vars(torch.Tensor):
            torch.Tensor.__new__ = self

    def _close(self) -> None:
        self._is_open = False
        self.pause()


def _is_needed_by_the_caller() -> bool:
    return mode.is_on() and not stack.module_name(stack.nearest_outside()).startswith(_KNOW_IT_BY_IDENTITY)


def _outside_the_mode(construct: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(construct)
    @dynamo.skip_frames_of
    def construct_outside_the_mode(cls: type, *args: Any, **kwargs: Any) -> Any:
        if cls is torch.Tensor:
            return construct(cls, *args, **kwargs)
        resume = dynamo.call_without_dynamo(mode.leave)
        try:
            return construct(cls, *args, **kwargs)
        finally:
            dynamo.call_without_dynamo(resume)

    return construct_outside_the_mode
