"""Lets the workers of a DataLoader, which are new processes in every epoch, give each notice once between them.

The first to give a notice leaves an empty file in a temporary folder, which the main process removes as it ends.
"""

from __future__ import annotations

import atexit
import os
import sys
from pathlib import Path


def another_has_said(notice: str) -> bool:
    data = sys.modules.get("torch.utils.data")
    if data is None or data.get_worker_info() is None:
        return False
    try:
        (folder := _folder()).mkdir(mode=0o700, exist_ok=True)
        (folder / _digest(f"{os.getppid()} {notice}".encode(errors="replace"))).touch(exist_ok=False)
    except OSError as error:  # Without the folder, it is better to repeat a notice than to lose it.
        return isinstance(error, FileExistsError)
    return False


def _folder() -> Path:
    import multiprocessing
    import tempfile

    # All the processes that multiprocessing has started for one program share this random key, and no others know it.
    return Path(tempfile.gettempdir(), f"dtype-autofix-{_digest(multiprocessing.current_process().authkey)}")


def _digest(data: bytes) -> str:
    import hashlib

    return hashlib.sha256(data).hexdigest()[:24]


@atexit.register
def _remove_folder() -> None:
    if "multiprocessing.queues" in sys.modules and sys.modules["multiprocessing"].parent_process() is None:
        import shutil

        shutil.rmtree(_folder(), ignore_errors=True)
