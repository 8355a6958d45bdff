"""Where an operator is running: the user's line and the layer. In backward, those of the forward that it belongs to."""

from __future__ import annotations

import array
import os
import weakref
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dtype_autofix.core import callsites
from dtype_autofix.source import layers, stack

USER, LIBRARY, COLLATE = "user", "library", "collate"
_PASSING = "passing"
_BETWEEN_CALLER_AND_CHECK = (
    "dtype_autofix.diagnose",
    "dtype_autofix.intercept.guard",
    "dtype_autofix.intercept.wrapper",
)
_MOST_NODES, _MOST_ENTRIES = 2**17, 2**14
_TORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep


class Place(NamedTuple):
    site: callsites.CallSite
    layer: str
    caller: str = USER
    """Whose code called torch: the user's own, a library's, or the function that collates a batch."""
    is_backward: bool = False

    def describe(self) -> str:
        return f"{self.site} in {self.layer}" if self.layer else str(self.site)


_owners: dict[str, str] = {}
_places: dict[tuple[Any, ...], Place] = {}
_paths: dict[tuple[int, int], tuple[Any, str]] = {}
_next_node = getattr(torch._C._autograd, "_get_sequence_nr", None)
_forward_places: list[Place | None] = [None] * _MOST_NODES
_node_numbers = array.array("q", [-1]) * _MOST_NODES


def in_backward() -> bool:
    """A checkpoint's forward runs inside backward too, but with gradients on."""
    return torch._C._current_autograd_node() is not None and not torch.is_grad_enabled()


def here() -> Place:
    if not in_backward():
        return on_the_stack()
    number = torch._C._current_autograd_node()._sequence_nr() if _next_node else -2
    forward = _forward_places[number % _MOST_NODES] if _node_numbers[number % _MOST_NODES] == number else None
    return (forward or on_the_stack())._replace(is_backward=True)


def remember_for_backward(inputs: list[Tensor]) -> None:
    """Autograd has made the operator's node by the time that the mode sees it."""
    if _next_node and (torch.is_grad_enabled() or any(tensor.requires_grad for tensor in inputs)):
        number = _next_node() - 1
        if number >= 0 and _node_numbers[number % _MOST_NODES] != number:
            _node_numbers[number % _MOST_NODES], _forward_places[number % _MOST_NODES] = number, on_the_stack()


def on_the_stack() -> Place:
    user = caller = innermost = outermost = None
    for frame in stack.frames():
        code = frame.f_code
        if user is None:
            owner = _owners.get(code.co_filename) or _owner_of(frame)
            caller = caller or (None if owner is _PASSING else owner)
            user = frame if owner is USER else None
        if code.co_name == layers.CALL:
            innermost, outermost = innermost or frame, frame
    user = user or stack.users_frame()
    layer = _path_of(layers.layer_of(outermost), layers.layer_of(innermost)) if innermost and outermost else ""
    if (key := (user.f_code.co_filename, user.f_lineno, layer, caller)) not in _places:
        if len(_places) > _MOST_ENTRIES:
            _places.clear()
        _places[key] = Place(callsites.site_at(user.f_code.co_filename, user.f_lineno), layer, caller or LIBRARY)
    return _places[key]


def _owner_of(frame: FrameType) -> str:
    file = frame.f_code.co_filename
    if file.startswith((_TORCH_FOLDER, stack.PACKAGE_FOLDER)):
        return _owners.setdefault(file, COLLATE if file.endswith("collate.py") else _PASSING)
    return _owners.setdefault(file, USER if stack.is_users(frame) else LIBRARY)


def _path_of(model: Any, layer: Any) -> str:
    if model is None or layer is None:
        return ""
    known = _paths.get((id(model), id(layer)))
    if known is None or known[0]() is not layer:
        if len(_paths) > _MOST_ENTRIES:
            _paths.clear()
        paths = {id(layer): type(layer).__name__, **layers.paths_in(model)}
        _paths.update(
            {(id(model), id(each)): (weakref.ref(each), paths[id(each)]) for each in (layer, *model.modules())}
        )
    return _paths[id(model), id(layer)][1]


def calling_frame() -> FrameType:
    """The frame that called the operator which is being checked."""
    callers = (frame for frame in stack.frames() if not stack.module_name(frame).startswith(_BETWEEN_CALLER_AND_CHECK))
    return next(callers, None) or stack.users_frame()


def is_in_a_repair() -> bool:
    """A repair casts and sums on trial, and looks at the outcome itself."""
    return stack.module_name(calling_frame()).startswith(("dtype_autofix.numerics", "dtype_autofix.patches"))


def is_in_an_optimizer() -> bool:
    return any(
        frame.f_code.co_name == "wrapper" and stack.module_name(frame) == "torch.optim.optimizer"
        for frame in stack.frames()
    )


def is_in_a_closure() -> bool:
    """That of an optimizer's step."""
    return any(frame.f_code.co_name == "run_and_arrive" and stack.is_ours(frame) for frame in stack.frames())


def member_being_cast() -> str:
    """The weight or buffer that a layer's `to`, `half` or the like is casting now, if any."""
    for frame in stack.frames():
        if frame.f_code.co_name == "_apply" and stack.module_name(frame) == "torch.nn.modules.module":
            variables = stack.variables_of(frame)
            return f"{type(variables.get('self')).__name__}.{variables.get('key')}"
    return ""
