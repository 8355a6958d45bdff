"""Finds the layers that are running, and their paths in their model, from the stack. It needs no hook."""

from __future__ import annotations

from collections.abc import Iterator
from types import FrameType
from typing import Any

from torch.nn import Module


def calls(frame: FrameType | None) -> list[FrameType]:
    """The frames in which torch is calling a module, innermost first."""
    return [each for each in _stack(frame) if each.f_code.co_name == "_call_impl" and module_of(each) is not None]


def module_of(frame: FrameType) -> Any:
    module = frame.f_locals.get("self")
    return module if isinstance(module, Module) else None


def outermost(frame: FrameType | None) -> Any:
    """A program may also call `forward` or `generate` itself."""
    frames = [each for each in _stack(frame) if each.f_code.co_name in ("_call_impl", "forward", "generate")]
    return next((module for module in map(module_of, reversed(frames)) if module is not None), None)


def paths_in(model: Any) -> dict[int, str]:
    """By the id of each layer. The model itself, and a layer that has only a number, go by the model's class."""
    name = type(model).__name__
    return {
        id(layer): f"{name}.{path}" if path[:1].isdigit() else path.removeprefix("_orig_mod.") or name
        for path, layer in model.named_modules()
    }


def _stack(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back
