"""The user's files: which may be edited, writing them whole or not at all, and the diff."""

from __future__ import annotations

import contextlib
import difflib
import io
import os
import shutil
import stat
import tempfile
import time
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

from dtype_autofix.edits.edit import Edit
from dtype_autofix.fix import splicing

_MARKS_OF_AN_ENVIRONMENT = ("pyvenv.cfg", "conda-meta")
_LIBRARY_FOLDERS = ("site-packages", "dist-packages", "__pypackages__")


class Sources:
    def __init__(self, folder: Path) -> None:
        self.folder, self._start = folder.resolve(), time.time_ns()
        self.originals: dict[Path, bytes] = {}
        self.texts: dict[Path, bytes] = {}
        """What each file holds, unless someone else has changed it."""
        self.left_alone: dict[Path, str] = {}
        self.were_changed_by_others = False

    def can_edit(self, edit: Edit) -> bool:
        path = Path(edit.file).resolve()
        if path not in self.texts and path not in self.left_alone:
            try:
                reason = self._why_not(path)
                self.originals[path] = self.texts[path] = path.read_bytes()
            except OSError as error:
                reason = str(error.strerror)
            if reason:
                self.left_alone[path] = reason
        return path not in self.left_alone

    def _why_not(self, path: Path) -> str:
        if path.suffix != ".py" or not path.is_relative_to(self.folder):
            return "it is not a .py file under this folder"
        folders = [each for each in path.parents if each.is_relative_to(self.folder) and each != self.folder]
        is_in_an_environment = any((each / mark).exists() for each in folders for mark in _MARKS_OF_AN_ENVIRONMENT)
        if is_in_an_environment or any(name in path.parts for name in _LIBRARY_FOLDERS):
            return "it is an installed library's"
        status = path.stat()
        # root can write anything, so for root it counts that a file is marked read-only in a folder that is not.
        is_marked = path.parent.stat().st_mode & stat.S_IWUSR and not status.st_mode & stat.S_IWUSR
        if is_marked or not (os.access(path, os.W_OK) and os.access(path.parent, os.W_OK)):
            return "it is read-only"
        if status.st_nlink > 1:
            return "it has hard links, which an atomic write would break"
        has_changed = any(self._start < each <= time.time_ns() for each in (status.st_mtime_ns, status.st_ctime_ns))
        return "it has changed since the run began" if has_changed else ""

    def edited(self, edits: Collection[Edit]) -> dict[Path, tuple[bytes, int]]:
        """Each file's new text, and the line of an added import. A file that does not fit is left alone."""
        by_file: defaultdict[Path, list[Edit]] = defaultdict(list)
        for edit in edits:
            by_file[Path(edit.file).resolve()].append(edit)
        results = {}
        for path, own in by_file.items():
            try:
                if self._is_as_we_left_it(path):
                    results[path] = splicing.edited(self.texts[path], {edit._replace(file="") for edit in own})
            except splicing.UnfitError as error:
                self.left_alone[path] = str(error)
        return results

    def _is_as_we_left_it(self, path: Path) -> bool:
        with contextlib.suppress(OSError):
            if path.read_bytes() == self.texts[path]:
                return True
        self.were_changed_by_others = True
        has_edits = self.texts[path] != self.originals[path]
        self.left_alone[path] = f"it has changed since the run began{', and may hold unproven edits' * has_edits}"
        return False

    def write(self, texts: Mapping[Path, bytes]) -> None:
        for path, text in texts.items():
            if text != self.texts[path] and self._is_as_we_left_it(path):
                _replace(path, text)
                self.texts[path] = text

    def look_for_changes(self) -> None:
        """A proof says nothing about a file that was saved while it ran."""
        for path in self.texts.keys() - self.left_alone.keys():
            self._is_as_we_left_it(path)

    def diff(self, texts: Mapping[Path, bytes]) -> bytes:
        return b"".join(line for path in sorted(texts) for line in self._diff_of(path, texts[path]))

    def _diff_of(self, path: Path, text: bytes) -> Iterator[bytes]:
        name = os.fsencode(path.relative_to(self.folder).as_posix())
        name += b"\t" if b" " in name else b""  # This is how git ends such a name.
        old, new = io.BytesIO(self.originals[path]).readlines(), io.BytesIO(text).readlines()
        for line in difflib.diff_bytes(difflib.unified_diff, old, new, b"a/" + name, b"b/" + name):
            yield line if line.endswith(b"\n") else line + b"\n\\ No newline at end of file\n"


def _replace(path: Path, text: bytes) -> None:
    descriptor, name = tempfile.mkstemp(dir=path.parent, prefix=".dtype-autofix-")
    try:
        with open(descriptor, "wb") as file:
            file.write(text)
            file.flush()
            os.fsync(descriptor)
        with contextlib.suppress(OSError, AttributeError):  # Only root can keep another's file theirs.
            os.chown(name, path.stat().st_uid, path.stat().st_gid)
        shutil.copymode(path, name)
        os.replace(name, path)
    finally:
        Path(name).unlink(missing_ok=True)
