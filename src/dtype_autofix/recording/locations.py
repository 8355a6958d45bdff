"""Finds from the stack where torch is being called. It runs at most operators, so it works out each answer once."""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any, NamedTuple

from torch.utils.weak import WeakIdKeyDictionary

from dtype_autofix.core.callsites import CallSite, site_at
from dtype_autofix.recording.records import Location
from dtype_autofix.source import layers, stack, statements

_REPAIRING = ("dtype_autofix.patches", "dtype_autofix.numerics", "dtype_autofix.edits")
_MOST_ENTRIES = 2**14


class _CodeRole(NamedTuple):
    is_users: bool
    is_a_librarys: bool
    only_hands_on: bool
    is_a_repair: bool
    code: CodeType
    """Holding it keeps its id from being used again."""


class Locator:
    def __init__(self, is_part_of_torch: Callable[[FrameType], bool]) -> None:
        """The frames that pass `is_part_of_torch` do not count as a library between the user's code and torch."""
        self._is_part_of_torch = is_part_of_torch
        self._roles: dict[int, _CodeRole] = {}
        self._locations: dict[tuple[Any, ...], Location] = {}
        self._paths: dict[tuple[int, int], tuple[weakref.ref[Any], str]] = {}
        self._paths_by_model = WeakIdKeyDictionary()

    def callers(self) -> tuple[FrameType, FrameType | None]:
        """The user's frame, and the innermost frame of a library below it. Neither may be kept."""
        roles, library = self._roles, None
        for frame in stack.frames():
            role = roles.get(id(frame.f_code)) or self._role_of(frame)
            if role.is_users:
                return frame, library
            if library is None and role.is_a_librarys:
                library = frame
        return (nearest := stack.users_frame()), library or nearest

    def location_of(self, user: FrameType, library: FrameType | None, layer: str = "") -> Location:
        key = id(user.f_code), user.f_lasti, library and (id(library.f_code), library.f_lasti), layer
        if (location := self._locations.get(key)) is None:
            if len(self._locations) > _MOST_ENTRIES:
                self._locations.clear()
            location = self._locations[key] = Location(_site_of(user), layer, library and _site_of(library))
        return location

    def here(self) -> Location:
        """The location of the running call, with its layer."""
        user, library = self.callers()
        return self.location_of(user, library, self._running_layer())

    def is_in_a_repair(self) -> bool:
        """Whether a patch has made the running call. It casts and sums on trial, and checks the outcome itself."""
        for frame in stack.frames():
            role = self._roles.get(id(frame.f_code)) or self._role_of(frame)
            if role.is_a_repair or not role.only_hands_on:
                return role.is_a_repair
        return False

    def _role_of(self, frame: FrameType) -> _CodeRole:
        code, is_users = frame.f_code, stack.is_users(frame)
        role = self._roles[id(code)] = _CodeRole(
            is_users,
            is_a_librarys=not (is_users or stack.is_ours(frame) or self._is_part_of_torch(frame)),
            only_hands_on=statements.is_thin(frame),
            is_a_repair=stack.module_name(frame).startswith(_REPAIRING),
            code=code,
        )
        return role

    def _running_layer(self) -> str:
        calls = [frame for frame in stack.frames() if frame.f_code.co_name == layers.CALL]
        if not calls or (layer := layers.layer_of(calls[0])) is None:
            return ""
        # The depth stands for the outermost model, since reading a frame's variables is slow.
        known = self._paths.get(key := (id(layer), len(calls)))
        if known is None or known[0]() is not layer:
            known = self._paths[key] = weakref.ref(layer), self._path_in(layers.layer_of(calls[-1]), layer)
        return known[1]

    def _path_in(self, model: Any, layer: Any) -> str:
        if len(self._paths) > _MOST_ENTRIES:
            self._paths.clear()
        model = layer if model is None else model
        paths = self._paths_by_model.get(model)
        if paths is None or layer not in paths:  # Listing a model's layers again for each of them would be slow.
            by_id = layers.paths_in(model)
            paths = self._paths_by_model[model] = WeakIdKeyDictionary()
            for each in model.modules():
                paths[each] = by_id[id(each)]
        return paths.get(layer, type(layer).__name__)


def _site_of(frame: FrameType) -> CallSite:
    file = frame.f_code.co_filename
    return site_at(file if file.startswith("<") else os.path.abspath(file), frame.f_lineno)
