"""Finds the layers that are running, and their paths in their model, from the stack. It needs no hook."""

from __future__ import annotations

from types import FrameType
from typing import Any

from dtype_autofix.core.callsites import CallSite
from dtype_autofix.core.tensors import is_layer
from dtype_autofix.source import stack

CALL = "_call_impl"
"""The method in which torch runs a layer."""


def calls(start: FrameType | None = None) -> list[FrameType]:
    """The frames in which torch is calling a layer, innermost first."""
    return [frame for frame in stack.frames(start) if frame.f_code.co_name == CALL and layer_of(frame) is not None]


def layer_of(frame: FrameType) -> Any:
    layer = stack.variables_of(frame).get("self")
    return layer if is_layer(layer) else None


def caller_of(call: FrameType) -> FrameType:
    """The frame whose code called the layer."""
    outside = (frame for frame in stack.frames(call) if not stack.is_ours(frame))
    return next((frame for frame in outside if not frame.f_code.co_name.endswith(CALL)), call)


def outermost_model() -> Any:
    """A program may also call `forward` or `generate` itself."""
    frames = [frame for frame in stack.frames() if frame.f_code.co_name in (CALL, "forward", "generate")]
    return next((layer for layer in map(layer_of, reversed(frames)) if layer is not None), None)


def site_of_the_model_call() -> CallSite | None:
    """The line that called the outermost running layer, which all the layers of one model have in common."""
    running = calls()
    return stack.users_site(running[-1]) if running else None


def paths_in(model: Any) -> dict[int, str]:
    """By the id of each layer. The model itself, and a layer that has only a number, go by the model's class."""
    name = type(model).__name__
    return {
        id(layer): f"{name}.{path}" if path[:1].isdigit() else path.removeprefix("_orig_mod.") or name
        for path, layer in model.named_modules()
    }
