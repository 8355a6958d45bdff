"""Finds from the stack where torch is being called. It runs at most operators, so it works out each answer once."""

from __future__ import annotations

import itertools
import os
import weakref
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any, NamedTuple

from dtype_autofix.core.callsites import CallSite, site_at
from dtype_autofix.recording.layer_names import LayerName, LayerNames
from dtype_autofix.recording.records import Location, SharedPaths
from dtype_autofix.source import layers, stack, statements

_REPAIRING = ("dtype_autofix.patches", "dtype_autofix.numerics", "dtype_autofix.edits")
_STOCK_CODE = ("torch.nn.modules.", "torch.optim.")
_MOST_ENTRIES = 2**14


class _CodeRole(NamedTuple):
    is_users: bool
    is_a_librarys: bool
    calls_a_layer: bool
    is_notable: bool
    """Whether it is any of those three."""
    only_hands_on: bool
    is_a_repair: bool
    code: CodeType
    """Holding it keeps its id from being used again."""


class _LayerCall(NamedTuple):
    """How a layer was last called. Confirming that is far quicker than walking the many frames above it."""

    layer: weakref.ref[Any]
    name: LayerName
    frames_to_the_top: int
    frames_to_the_user: int
    users_code: CodeType


class Locator:
    def __init__(
        self,
        is_part_of_torch: Callable[[FrameType], bool],
        on_shared_paths: Callable[[SharedPaths], None] = lambda _: None,
    ) -> None:
        """The frames that pass `is_part_of_torch` do not count as a library between the user's code and torch."""
        self._is_part_of_torch = is_part_of_torch
        self._roles: dict[int, _CodeRole] = {}
        self._locations: dict[tuple[Any, ...], Location] = {}
        self._layer_calls: dict[int, _LayerCall] = {}
        self._names = LayerNames(on_shared_paths)

    def callers(self) -> tuple[FrameType, FrameType | None]:
        """The user's frame, and the innermost frame of a library below it. Neither may be kept."""
        user, library, _ = self._walk(looks_for_a_layer=False)
        if user:
            return user, library
        nearest = stack.users_frame()
        return nearest, library or (None if stack.is_users(nearest) else nearest)

    def location_of(self, user: FrameType, library: FrameType | None, layer: LayerName = LayerName()) -> Location:  # noqa: B008
        key = id(user.f_code), user.f_lasti, library and (id(library.f_code), library.f_lasti), layer
        if (location := self._locations.get(key)) is None:
            if len(self._locations) > _MOST_ENTRIES:
                self._locations.clear()
            below = itertools.takewhile(lambda frame: frame is not user, stack.frames())
            location = self._locations[key] = Location(
                _site_of(user),
                layer.path,
                library and _site_of(library),
                layer_with_model=layer.with_model,
                is_in_stock_code=any(stack.module_name(frame).startswith(_STOCK_CODE) for frame in below),
            )
        return location

    def here(self) -> Location:
        """The location of the running call, with its layer."""
        user, library, depth = self._walk(looks_for_a_layer=True)
        if not depth or (layer := layers.layer_of(stack.frame_at(depth))) is None:
            return self.location_of(user, library) if user else self.location_of(*self.callers())
        known = self._layer_calls.get(id(layer))
        if known and known.layer() is layer and _is_called_in_the_same_way(known, depth + 1):
            return self.location_of(user or stack.frame_at(depth + known.frames_to_the_user), library, known.name)
        caller, name = self._describe_the_call_of(layer, stack.frame_at(depth))
        return self.location_of(user or caller, library, name)

    def name_of_the_running(self, layer: Any) -> LayerName:
        calls = layers.calls()
        return self._names.name_of(layer, calls[0]) if calls else LayerName(*[type(layer).__name__] * 2)

    def is_in_a_repair(self) -> bool:
        """Whether a patch has made the running call. It casts and sums on trial, and checks the outcome itself."""
        for frame in stack.frames():
            role = self._roles.get(id(frame.f_code)) or self._role_of(frame)
            if role.is_a_repair or not role.only_hands_on:
                return role.is_a_repair
        return False

    def _role_of(self, frame: FrameType) -> _CodeRole:
        code, is_users = frame.f_code, stack.is_users(frame)
        is_a_librarys = not (is_users or stack.is_ours(frame) or self._is_part_of_torch(frame))
        role = self._roles[id(code)] = _CodeRole(
            is_users,
            is_a_librarys,
            calls_a_layer=code.co_name == layers.CALL,
            is_notable=is_users or is_a_librarys or code.co_name == layers.CALL,
            only_hands_on=statements.is_thin(frame),
            is_a_repair=stack.module_name(frame).startswith(_REPAIRING),
            code=code,
        )
        return role

    def _walk(self, looks_for_a_layer: bool) -> tuple[FrameType | None, FrameType | None, int]:
        """Find the user's frame, the library's, and the depth of the innermost call of a layer, or 0.

        It ends once it has that depth and either frame, or has the user's frame and does not look for a layer.
        """
        roles, user, library, layer_depth, depth = self._roles, None, None, 0, 0
        frame: Any = stack.frame_at(2)
        while frame is not None:  # This is the hottest loop of `diagnose`, so it does without `stack.frames`.
            role = roles.get(id(frame.f_code)) or self._role_of(frame)
            if role.is_notable:
                if role.calls_a_layer and looks_for_a_layer:
                    layer_depth = layer_depth or depth + 1
                if user is None and role.is_users:
                    user = frame
                elif role.is_a_librarys and not (user or library):
                    library = frame
                if (user or library) if layer_depth else user and not looks_for_a_layer:
                    break
            frame, depth = frame.f_back, depth + 1
        return user, library, layer_depth

    def _describe_the_call_of(self, layer: Any, call: FrameType) -> tuple[FrameType, LayerName]:
        """The user's frame above a layer's call, and the layer's name."""
        if len(self._layer_calls) > _MOST_ENTRIES:
            self._layer_calls.clear()
        above, user, name = list(stack.frames(call)), stack.users_frame(call), self._names.name_of(layer, call)
        if user in above:  # In backward it may be on another thread.
            known = _LayerCall(weakref.ref(layer), name, len(above) - 1, above.index(user), user.f_code)
            self._layer_calls[id(layer)] = known
        return user, name


def _is_called_in_the_same_way(known: _LayerCall, depth: int) -> bool:
    """Whether the stack above the layer's call at `depth` is as high as it was, with the user's code in its place."""
    try:
        top, user = stack.frame_at(depth + known.frames_to_the_top), stack.frame_at(depth + known.frames_to_the_user)
    except ValueError:
        return False
    return top.f_back is None and user.f_code is known.users_code


def _site_of(frame: FrameType) -> CallSite:
    return absolute(site_at(frame.f_code.co_filename, frame.f_lineno))


def absolute(site: CallSite) -> CallSite:
    """The same site with an absolute path, if it is in a file."""
    return site if site.file.startswith(("<", "Cell In[")) else CallSite(os.path.abspath(site.file), site.line)
