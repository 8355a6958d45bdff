"""The user's folder as it was before the first run, from which each rerun gets a throwaway copy.

Source and small files are copied. Large data, `.git` and environments are linked, and so is all beside the folder.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import shutil
import stat
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from dtype_autofix.fix import guard
from dtype_autofix.source import ownership

MOST_FILES = 500_000
LARGEST_COPY, MOST_COPIED_BYTES, MOST_COPIES = 64 * 2**20, 512 * 2**20, 5000
_FILES_IN_A_LARGE_FOLDER = 1000
_MOST_NEIGHBOURS = 20_000
_LINKED_UNSEEN = (".git", ".hg", "node_modules")


class TooManyFilesError(Exception):
    pass


class ChangedDataError(Exception):
    """The first run has changed a file of which there is no copy."""


@dataclass
class _Folder:
    path: str
    files: dict[str, tuple[int, int]] = field(default_factory=dict)
    """The size and the time of each regular file."""
    folders: dict[str, _Folder] = field(default_factory=dict)
    links: dict[str, str] = field(default_factory=dict)
    """The target of each symbolic link, and the path of anything else that is linked without a look inside."""

    def walk(self) -> Iterator[_Folder]:
        yield self
        for folder in self.folders.values():
            yield from folder.walk()

    def is_large_data(self) -> bool:
        names = [name for each in self.walk() for name in each.files]
        return len(names) > _FILES_IN_A_LARGE_FOLDER and not any(name.endswith(".py") for name in names)


class Snapshot:
    def __init__(self, folder: Path, root: str) -> None:
        """Look at `folder`, and keep copies under `root`, which is a temporary folder."""
        self._folder, self._root, self._count = str(folder), root, 0
        self.copy = guard.copy_of(self._folder, root)
        self._tree = self._scan(self._folder)
        self._neighbours = {str(each): _names_in(each) for each in folder.parents}
        self._kept: dict[str, str] = {}
        """Where each file that has been copied is kept."""
        self._now: _Folder | None = None

    def _scan(self, path: str) -> _Folder:
        folder = _Folder(path)
        with contextlib.suppress(PermissionError, FileNotFoundError), os.scandir(path) as listing:
            for entry in listing:
                self._count += 1
                if self._count > MOST_FILES:
                    raise TooManyFilesError
                with contextlib.suppress(FileNotFoundError):
                    self._add(folder, entry)
        return folder

    def _add(self, folder: _Folder, entry: os.DirEntry[str]) -> None:
        status = entry.stat(follow_symlinks=False)
        if entry.name == "__pycache__" or entry.path == self._root:  # Bytecode names the files that it came from.
            return
        if entry.is_symlink():
            folder.links[entry.name] = self._in_the_copy(os.readlink(entry.path))
        elif stat.S_ISREG(status.st_mode):
            folder.files[entry.name] = status.st_size, status.st_mtime_ns
        elif entry.is_dir() and entry.name not in _LINKED_UNSEEN and not ownership.is_an_environment(Path(entry.path)):
            folder.folders[entry.name] = self._scan(entry.path)
        else:
            folder.links[entry.name] = entry.path

    def _in_the_copy(self, target: str) -> str:
        return self.copy + target.removeprefix(self._folder) if Path(target).is_relative_to(self._folder) else target

    def keep_copies(self) -> None:
        """Copy all source, and the smallest of the other files."""
        os.mkdir(kept := os.path.join(self._root, "kept"))
        files = sorted(_files_worth_a_copy(self._tree))
        sources, others = ([each for each in files if each[1].endswith(".py") is wanted] for wanted in (True, False))
        others = [each for each in others[:MOST_COPIES] if each[0] <= LARGEST_COPY]
        totals = itertools.accumulate(size for size, _ in others)
        within_budget = [each for each, total in zip(others, totals) if total <= MOST_COPIED_BYTES]
        for number, (_, path) in enumerate([*sources, *within_budget]):
            with contextlib.suppress(PermissionError, FileNotFoundError):  # Then it is linked.
                self._kept[path] = shutil.copy2(path, os.path.join(kept, str(number)))

    def restore(self, edited: Mapping[Path, bytes]) -> None:
        """Make the copy anew, with these texts in place of some files."""
        if self._now is None:
            self._count = -MOST_FILES  # The first run may have added files.
            self._now = self._scan(self._folder)
        shutil.rmtree(os.path.join(self._root, "copy"), ignore_errors=True)
        self._build(self._tree, self._now)
        for parent, names in self._neighbours.items():
            for name in names:
                with contextlib.suppress(OSError):  # The way to the copy is there already.
                    os.symlink(os.path.join(parent, name), os.path.join(guard.copy_of(parent, self._root), name))
        for path, text in edited.items():
            copy = Path(guard.copy_of(str(path), self._root))
            if copy.resolve() != copy:
                raise ChangedDataError(path)
            copy.write_bytes(text)

    def _build(self, before: _Folder, now: _Folder) -> None:
        os.makedirs(home := guard.copy_of(before.path, self._root))
        for name, size_and_time in before.files.items():
            if (path := os.path.join(before.path, name)) in self._kept:
                shutil.copy2(self._kept[path], os.path.join(home, name))
            elif now.files.get(name) == size_and_time:
                os.symlink(path, os.path.join(home, name))
            else:
                raise ChangedDataError(path)
        for name, target in before.links.items():
            os.symlink(target, os.path.join(home, name))
        for name, folder in before.folders.items():
            if folder == now.folders.get(name) and folder.is_large_data():
                os.symlink(folder.path, os.path.join(home, name))
            else:  # Where the first run has added to a large folder, the earlier files are linked one by one.
                self._build(folder, now.folders.get(name, _Folder(folder.path)))


def _files_worth_a_copy(folder: _Folder) -> Iterator[tuple[int, str]]:
    yield from ((size, os.path.join(folder.path, name)) for name, (size, _) in folder.files.items())
    for inner in folder.folders.values():
        if not inner.is_large_data():
            yield from _files_worth_a_copy(inner)


def _names_in(folder: Path) -> list[str]:
    with contextlib.suppress(OSError), os.scandir(folder) as listing:
        return [entry.name for entry in itertools.islice(listing, _MOST_NEIGHBOURS)]
    return []
