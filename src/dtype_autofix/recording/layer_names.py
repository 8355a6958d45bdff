"""Names a running layer by its path in its whole model, also where the program calls only a part of that."""

from __future__ import annotations

import contextlib
import itertools
import weakref
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch.utils.weak import WeakIdKeyDictionary

from dtype_autofix.recording.records import SharedPaths
from dtype_autofix.source import layers, stack


class LayerName(NamedTuple):
    path: str = ""
    with_model: str = ""


class _Model:
    def __init__(self, layer: Any, name: str) -> None:
        self.layer, self.name = weakref.ref(layer), name
        self.names = WeakIdKeyDictionary()
        """Those of its layers."""


class LayerNames:
    def __init__(self, on_shared_paths: Callable[[SharedPaths], None]) -> None:
        self._on_shared_paths = on_shared_paths
        self._models = WeakIdKeyDictionary()
        """For each layer that the program has called itself, the model that it is a part of."""
        self._by_path: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
        self._by_name: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()

    def name_of(self, layer: Any, call: FrameType) -> LayerName:
        outermost_call = layers.calls(call)[-1]
        outermost = layers.layer_of(outermost_call)
        model = self._models.get(outermost)
        if model is None or model.layer() is None:
            model = self._models[outermost] = self._model_around(outermost, outermost_call)
        if layer not in model.names and _holds(whole := model.layer(), layer):
            self._list_layers(model, whole)
        # A forward may make a layer of its own, such as a loss.
        return model.names.get(layer) or LayerName(type(layer).__name__, f"{model.name}.{type(layer).__name__}")

    def _model_around(self, part: Any, call: FrameType) -> _Model:
        """Of the models that the callers have in their variables, the largest that holds the part."""
        whole, names = part, dict[int, str]()
        for name, layer in _layers_in_variables(call):
            if id(layer) not in names and layer is not whole and _holds(layer, whole):
                whole = layer
            names[id(layer)] = names.get(id(layer)) or ("" if name == "self" or name.startswith("_") else name)
        if whole not in self._models:
            name = names.get(id(whole)) or type(whole).__name__
            numbered = itertools.chain([name], (f"{name}#{number}" for number in itertools.count(2)))
            name = next(each for each in numbered if self._by_name.setdefault(each, whole) is whole)
            self._models[whole] = _Model(whole, name)
        return self._models[whole]

    def _list_layers(self, model: _Model, whole: Any) -> None:
        shared = set()
        for full_path, layer in named_layers(whole):
            path = full_path.removeprefix("_orig_mod.")
            name = LayerName(path, f"{model.name}.{path}") if path else LayerName(type(layer).__name__, model.name)
            model.names[layer] = name
            if self._by_path.setdefault(name.path, layer) is not layer:
                shared.add(name.path)
        if shared:
            self._on_shared_paths(SharedPaths(frozenset(shared)))


def named_layers(model: Any) -> Iterator[tuple[str, Any]]:
    """As `named_modules()`, which fails for a layer that has no hash, and which the program may have overridden."""
    seen, left = set(), [("", model)]
    while left:
        path, layer = left.pop()
        if _is_a_layer(layer) and id(layer) not in seen:
            seen.add(id(layer))
            yield path, layer
            left += [
                (f"{path}.{name}" if path else name, each) for name, each in reversed(list(layer._modules.items()))
            ]


def _holds(model: Any, layer: Any) -> bool:
    return any(each is layer for _, each in named_layers(model))


def _layers_in_variables(call: FrameType) -> Iterator[tuple[str, Any]]:
    """Those that the user's code can name, and those of each running method's object, the outermost first."""
    for frame in reversed(list(stack.frames(call))):
        is_users = stack.is_users(frame)
        if stack.is_ours(frame) or not (is_users or "self" in frame.f_code.co_varnames[:1]):
            continue
        own = stack.variables_of(frame)
        variables = {**frame.f_globals, **own} if is_users else {"self": own.get("self")}
        if not _is_a_layer(own.get("self")):
            with contextlib.suppress(AttributeError):
                variables.update(object.__getattribute__(own.get("self"), "__dict__"))
        yield from ((str(name), value) for name, value in variables.items() if _is_a_layer(value))


def _is_a_layer(value: Any) -> bool:
    """`isinstance` would wake a lazy proxy. A layer that is still being built has no table of its parts."""
    return issubclass(type(value), torch.nn.Module) and "_modules" in vars(value)
