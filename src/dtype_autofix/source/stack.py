"""Every walk of the stack, and every read of a running frame's variables.

Both can keep the program's tensors alive, so no other module does either for itself.
"""

from __future__ import annotations

import inspect
import itertools
import sys
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any, Generic, NamedTuple, TypeVar

from dtype_autofix.core.callsites import CallSite, site_at
from dtype_autofix.source import ownership

_CALLERS_OF_THE_ENGINE = ("torch.autograd", "torch.autograd.graph")
_USE_THE_SNAPSHOT = frozenset(["locals", "vars", "exec", "eval", "f_locals"])
_ABOVE_THE_ASKER = 2
_MOST_LINES = 4096
_State = TypeVar("_State")


def frames(start: FrameType | None = None) -> Iterator[FrameType]:
    """Outwards from `start`, or from the caller of the function that asks.

    A function that held its own frame would be a cycle, which keeps every frame above it alive, with its variables.
    """
    return _outwards_from(start or sys._getframe(_ABOVE_THE_ASKER))


frame_at = sys._getframe
"""The frame that is this many calls above the asker's. It raises ValueError if there is none."""


def _outwards_from(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def module_name(frame: Any) -> str:
    return str(frame.f_globals.get("__name__"))


def is_users(frame: Any) -> bool:
    return ownership.distance(frame.f_code.co_filename, module_name(frame)) == ownership.USER


def is_ours(frame: Any) -> bool:
    return ownership.distance(frame.f_code.co_filename, module_name(frame)) == ownership.OURS


def users_frame(start: FrameType | None = None) -> FrameType:
    """The nearest frame of the user's own code. Failing that, of an installed package, and then of a library."""
    nearest: dict[int, FrameType] = {}
    for frame in itertools.chain(frames(start), _frames_that_wait_for_backward()):
        if (distance := ownership.distance(frame.f_code.co_filename, module_name(frame))) == ownership.USER:
            return frame
        nearest.setdefault(distance, frame)
    return nearest[min(nearest)]


def _frames_that_wait_for_backward() -> Iterator[FrameType]:
    """For a GPU, backward runs on a thread of torch's own, whose stack does not lead to the call."""
    running_node = getattr(sys.modules.get("torch._C"), "_current_autograd_node", None)
    if running_node and running_node() is not None:
        waiting = (each for each in sys._current_frames().values() if module_name(each) in _CALLERS_OF_THE_ENGINE)
        yield from _outwards_from(next(waiting, None))


def users_site(start: FrameType | None = None) -> CallSite:
    frame = users_frame(start)
    return site_at(frame.f_code.co_filename, frame.f_lineno)


def frames_outside() -> Iterator[FrameType]:
    """Those that are not this package's, innermost first."""
    return (frame for frame in frames() if not is_ours(frame))


def nearest_outside() -> FrameType:
    """The frame that called into this package. A thread that has no other gives the package's own."""
    return next(frames_outside(), None) or users_frame()


def callee_of(caller: FrameType) -> FrameType | None:
    return next((frame for frame in frames() if frame.f_back is caller), None)


def variables_of(frame: FrameType) -> dict[str, Any]:
    """A copy of the frame's local variables, which leaves no reference to them in the frame.

    Before Python 3.13, `f_locals` is a snapshot that the frame keeps, so a variable that is then deleted stays alive.
    """
    code = frame.f_code
    if sys.version_info >= (3, 13) or not code.co_flags & inspect.CO_OPTIMIZED:
        return dict(frame.f_locals)
    # The function may hold the snapshot, and would see it change. pytest's own use of it, in an assert, is brief.
    if not _USE_THE_SNAPSHOT.isdisjoint(code.co_names) and "@py_builtins" not in code.co_names:
        return {}
    variables = dict(snapshot := frame.f_locals)
    if frame.f_trace is None:  # A debugger writes the snapshot back into the variables.
        snapshot.clear()
    return variables


class Position(NamedTuple):
    """The user's instruction that led to a call. It can be checked without a walk of the whole stack."""

    depth: int
    """How many frames it is above the one that called into this package."""
    code: CodeType
    instruction: int

    @classmethod
    def of_this_call(cls) -> Position:
        user = users_frame()
        below = itertools.takewhile(lambda frame: frame is not user, frames(nearest_outside()))
        return cls(sum(1 for _ in below), user.f_code, user.f_lasti)

    def is_current(self) -> bool:
        own_frames, frame = 1, sys._getframe().f_back
        while frame is not None and frame.f_code.co_filename.startswith(ownership.PACKAGE_FOLDER):
            own_frames, frame = own_frames + 1, frame.f_back
        try:
            frame = sys._getframe(own_frames + self.depth)
        except ValueError:
            return False
        return frame.f_code is self.code and frame.f_lasti == self.instruction


class PerLine(Generic[_State]):
    """Keeps a state for each of the user's instructions that leads to a call."""

    def __init__(self, make_state: Callable[[], _State]) -> None:
        self._make_state = make_state
        self._states: dict[tuple[int, int], tuple[CodeType, _State]] = {}

    def here(self) -> _State:
        if len(self._states) >= _MOST_LINES:
            self._states.clear()
        user = users_frame()
        # By identity, since the code of a notebook's cell that is run again equals the earlier one.
        return self._states.setdefault((id(user.f_code), user.f_lasti), (user.f_code, self._make_state()))[1]
