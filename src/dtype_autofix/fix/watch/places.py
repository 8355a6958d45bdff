"""Where a call is made: the user's instruction, and the library's if one is between."""

from __future__ import annotations

import itertools
import os
from collections import Counter
from types import FrameType
from typing import Any, NamedTuple

from dtype_autofix.source import stack, statements


class Place(NamedTuple):
    """It does not name a column, so an edit leaves it as it was."""

    file: str
    line: int
    function: str
    library: str
    """Empty where the user's own expression made the call."""
    number: int
    """Which of the line's calls of that function it is."""


_REPAIRING = ("dtype_autofix.patches", "dtype_autofix.numerics", "dtype_autofix.edits")
_places: dict[tuple[Any, ...], Place] = {}
_numbers: Counter[tuple[Any, ...]] = Counter()
_kinds: dict[int, tuple[bool, bool, Any]] = {}


def here(function: str) -> tuple[Place, FrameType]:
    """With the user's frame, which must not be kept."""
    user = caller = None
    for frame in stack.frames():
        is_users, is_thin = (_kinds.get(id(frame.f_code)) or _kind_of(frame))[:2]
        caller = caller or (None if is_thin and not is_users else frame)
        if is_users:
            user = frame
            break
    user = user or stack.users_frame()
    caller = caller or user
    if (key := (id(user.f_code), user.f_lasti, id(caller.f_code), caller.f_lasti, function)) not in _places:
        is_direct = caller is user and stack.is_users(user)
        library = "" if is_direct else f"{stack.module_name(caller)}:{caller.f_lineno}"
        line = os.path.abspath(user.f_code.co_filename), user.f_lineno, function, library
        _numbers[line] += 1
        _places[key] = Place(*line, _numbers[line])
    return _places[key], user


def is_in_a_repair() -> bool:
    """A patch that wraps a function in Python runs outside the mode's call, so the mode is shown what it reads."""
    frames = itertools.takewhile(lambda frame: (_kinds.get(id(frame.f_code)) or _kind_of(frame))[1], stack.frames())
    return any(stack.module_name(frame).startswith(_REPAIRING) for frame in frames)


def _kind_of(frame: FrameType) -> tuple[bool, bool, Any]:
    """This table also keeps each code object alive, so that its id is not used again."""
    return _kinds.setdefault(id(frame.f_code), (stack.is_users(frame), statements.is_thin(frame), frame.f_code))
