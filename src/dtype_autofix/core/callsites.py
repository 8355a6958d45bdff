"""Finds the line of the user's program, and the rank, at which a fault was met."""

from __future__ import annotations

import functools
import os
import sys
from types import FrameType
from typing import NamedTuple

PACKAGE_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep
_USER, _INSTALLED, _LIBRARY, _OURS = range(4)
# Known by name as well as by place, since they also run from checkouts and --target folders.
_LIBRARIES = frozenset(
    ["accelerate", "adapters", "bitsandbytes", "deepspeed", "dtype_autofix", "numpy", "peft", "torch", "transformers"]
)


class CallSite(NamedTuple):
    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}, line {self.line}" if self.file.startswith("Cell In[") else f"{self.file}:{self.line}"


def innermost(frame: FrameType | None = None) -> CallSite:
    frame = users_frame(frame or sys._getframe(1))
    return site_at(frame.f_code.co_filename, frame.f_lineno)


def site_at(file: str, line: int) -> CallSite:
    """IPython gives each cell the name of a file that does not exist, and its tracebacks show the cell instead."""
    shell = getattr(getattr(sys.modules.get("IPython"), "InteractiveShell", None), "_instance", None)
    number = shell and getattr(shell.compile, "_filename_map", {}).get(file)
    return CallSite(file if number is None else f"Cell In[{number}]", line)


def is_users(frame: FrameType) -> bool:
    return _distance(frame.f_code.co_filename, frame.f_globals.get("__name__")) == _USER


def users_frame(frame: FrameType | None = None) -> FrameType:
    """The nearest frame of the user's own code. Failing that, of an installed package, and then of a library."""
    best = frame = frame or sys._getframe(1)
    nearest = _OURS
    while frame is not None and nearest != _USER:
        distance = _distance(frame.f_code.co_filename, frame.f_globals.get("__name__"))
        if distance < nearest:
            best, nearest = frame, distance
        frame = frame.f_back
    return best


def model_call() -> CallSite | None:
    """The line that called the outermost running module, which all the layers of one model have in common."""
    frame: FrameType | None = sys._getframe(1)
    outermost = None
    while frame is not None:
        if frame.f_code.co_name == "_call_impl":
            outermost = frame
        frame = frame.f_back
    return outermost and innermost(outermost)


@functools.lru_cache(maxsize=4096)
def _distance(file: str, module: str | None) -> int:
    import sysconfig  # It is slow to import, and a healthy program never gets here.

    if module != "__main__" and (file.startswith(("<", PACKAGE_FOLDER)) or str(module).partition(".")[0] in _LIBRARIES):
        return _OURS if file.startswith(PACKAGE_FOLDER) else _LIBRARY
    if "site-packages" in file or "dist-packages" in file or os.path.dirname(file) == sysconfig.get_path("scripts"):
        return _INSTALLED
    return _LIBRARY if file.startswith(os.path.dirname(os.__file__) + os.sep) else _USER


def rank() -> int | None:
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank()
    number = os.environ.get("RANK", "")
    return int(number) if number.isdecimal() else None
