"""Tells the user's own code from installed packages, from the libraries that are patched, and from this package."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from pathlib import Path

PACKAGE_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep
USER, INSTALLED, LIBRARY, OURS = range(4)
# Known by name as well as by place, since they also run from checkouts outside the current folder.
_LIBRARIES = frozenset(
    ["accelerate", "adapters", "bitsandbytes", "deepspeed", "numpy", "peft", "torchao", "transformers"]
)
_MARKS_OF_AN_ENVIRONMENT = ("pyvenv.cfg", "conda-meta")
_LIBRARY_FOLDERS = ("site-packages", "dist-packages", "__pypackages__")


def _current_folder() -> list[Path]:
    with contextlib.suppress(OSError):  # The program may have removed it.
        return [Path.cwd()]
    return []


_FIRST_FOLDER = _current_folder()
"""Hydra and others move into a folder for their output."""


@functools.lru_cache(maxsize=4096)
def distance(file: str, module: str) -> int:
    """How far code is from being the user's own."""
    package = module.partition(".")[0]
    if module != "__main__":
        if file.startswith(PACKAGE_FOLDER) or module.startswith("dtype_autofix."):
            return OURS
        if file.startswith("<") or package == "torch":
            return LIBRARY
    import sysconfig  # It is slow to import, and a healthy program never gets here.

    if "." in module:  # A package may write modules of its own elsewhere, as PyG does in the temporary folder.
        file = getattr(sys.modules.get(package), "__file__", None) or file
    path = Path(os.path.realpath(file))
    folder = next((each for each in (*_FIRST_FOLDER, *_current_folder()) if path.is_relative_to(each)), None)
    is_a_package = is_installed(path, folder) or (folder is None and _has_been_put_there_by_pip(path, package))
    if package in _LIBRARIES and (is_a_package or folder is None):
        return LIBRARY
    if is_of_the_standard_library(file):
        return LIBRARY
    return INSTALLED if is_a_package or os.path.dirname(file) == sysconfig.get_path("scripts") else USER


def is_installed(path: Path, folder: Path | None) -> bool:
    """Whether a file is in a `site-packages`, or in an environment that has been made inside the user's folder."""
    inner = [each for each in path.parents if folder and each.is_relative_to(folder) and each != folder]
    return any(map(is_an_environment, inner)) or any(name in path.parts for name in _LIBRARY_FOLDERS)


def is_an_environment(folder: Path) -> bool:
    return folder.name in _LIBRARY_FOLDERS or any(os.path.exists(folder / mark) for mark in _MARKS_OF_AN_ENVIRONMENT)


def is_of_the_standard_library(file: str) -> bool:
    return file.startswith(os.path.dirname(os.__file__) + os.sep) and not is_installed(Path(file), None)


def _has_been_put_there_by_pip(path: Path, package: str) -> bool:
    """As by `pip install --target`, which leaves its metadata beside the package."""
    return path.parent.name == package and any(path.parent.parent.glob("*.dist-info"))
