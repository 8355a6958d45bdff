"""Finds the line of the user's program that led to a repair."""

from __future__ import annotations

import os
import sys
import sysconfig
from types import FrameType
from typing import NamedTuple

_USER, _INSTALLED, _LIBRARY = range(3)
# Known by name as well as by place, since they also run from checkouts and --target folders.
_LIBRARIES = frozenset(
    ["accelerate", "adapters", "bitsandbytes", "deepspeed", "dtype_autofix", "numpy", "peft", "torch", "transformers"]
)
_distances: dict[str, int] = {}


class CallSite(NamedTuple):
    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


def innermost(frame: FrameType | None = None) -> CallSite:
    """The nearest frame of the user's own code or, failing that, of any package that is not a patched library."""
    best = frame = frame or sys._getframe(1)
    nearest = _LIBRARY
    while frame is not None and nearest != _USER:
        distance = _distances.get(frame.f_code.co_filename)
        if distance is None:
            distance = _distances[frame.f_code.co_filename] = _distance(frame)
        if distance < nearest:
            best, nearest = frame, distance
        frame = frame.f_back
    return CallSite(best.f_code.co_filename, best.f_lineno)


def model_call() -> CallSite:
    """The line that called the outermost running module, which all the layers of one model have in common."""
    frame: FrameType | None = sys._getframe(1)
    outermost = frame
    while frame is not None:
        if frame.f_code.co_name == "_call_impl":
            outermost = frame
        frame = frame.f_back
    return innermost(outermost)


def _distance(frame: FrameType) -> int:
    file = frame.f_code.co_filename
    package = str(frame.f_globals.get("__name__")).partition(".")[0]
    if package in _LIBRARIES or file.startswith(("<frozen", "<eval_with_key>")):
        return _LIBRARY
    if "site-packages" in file or "dist-packages" in file or os.path.dirname(file) == sysconfig.get_path("scripts"):
        return _INSTALLED
    return _LIBRARY if file.startswith(os.path.dirname(os.__file__) + os.sep) else _USER
