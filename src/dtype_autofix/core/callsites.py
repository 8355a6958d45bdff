"""The place of a fault: a line of the program, and a rank."""

from __future__ import annotations

import os
import sys
from typing import NamedTuple


class CallSite(NamedTuple):
    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}, line {self.line}" if self.file.startswith("Cell In[") else f"{self.file}:{self.line}"


def site_at(file: str, line: int) -> CallSite:
    """IPython gives each cell the name of a file that does not exist, and its tracebacks show the cell instead."""
    number = cell_numbers().get(file)
    return CallSite(file if number is None else f"Cell In[{number}]", line)


def file_behind(site: CallSite) -> str:
    """The name under which `linecache` has a site's source. A magic's cell comes after the cell that calls it."""
    return next(
        (file for file, number in reversed(cell_numbers().items()) if site.file == f"Cell In[{number}]"), site.file
    )


def cell_numbers() -> dict[str, int]:
    shell = getattr(getattr(sys.modules.get("IPython"), "InteractiveShell", None), "_instance", None)
    return getattr(shell.compile, "_filename_map", {}) if shell else {}


def rank() -> int | None:
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank()
    number = os.environ.get("RANK", "")
    return int(number) if number.isdecimal() else None
