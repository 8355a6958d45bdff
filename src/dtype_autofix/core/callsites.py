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
    shell = getattr(getattr(sys.modules.get("IPython"), "InteractiveShell", None), "_instance", None)
    number = shell and getattr(shell.compile, "_filename_map", {}).get(file)
    return CallSite(file if number is None else f"Cell In[{number}]", line)


def rank() -> int | None:
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank()
    number = os.environ.get("RANK", "")
    return int(number) if number.isdecimal() else None
