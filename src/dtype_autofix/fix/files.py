"""The user's files: which may be edited, writing them whole or not at all, and the diff."""

from __future__ import annotations

import contextlib
import difflib
import enum
import io
import os
import shutil
import stat
import tempfile
import time
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from dtype_autofix.edits.edit import Edit
from dtype_autofix.fix import splicing
from dtype_autofix.fix.splicing import EditedSource
from dtype_autofix.source import ownership


class SkipReason(enum.Enum):
    OUTSIDE = enum.auto()
    INSTALLED = enum.auto()
    READ_ONLY = enum.auto()
    HARD_LINKS = enum.auto()
    CHANGED = enum.auto()
    UNREADABLE = enum.auto()
    OTHER_TEXT = enum.auto()
    UNWRITABLE_EDITS = enum.auto()


class Skip(NamedTuple):
    reason: SkipReason
    detail: str = ""
    """The message of the error behind it."""


class SourceFiles:
    def __init__(self, folder: Path) -> None:
        self.folder, self._start = folder.resolve(), time.time_ns()
        self.originals: dict[Path, bytes] = {}
        self.texts: dict[Path, bytes] = {}
        """Each file's text with the edits that have been verified."""
        self.skipped: dict[Path, Skip] = {}

    def can_edit(self, edit: Edit) -> bool:
        path = Path(edit.file).resolve()
        if path not in self.texts and path not in self.skipped:
            try:
                if reason := self._reason_to_skip(path):
                    self.skipped[path] = Skip(reason)
                else:
                    self.originals[path] = self.texts[path] = path.read_bytes()
            except OSError as error:
                self.skipped[path] = Skip(SkipReason.UNREADABLE, str(error.strerror))
        return path not in self.skipped

    def _reason_to_skip(self, path: Path) -> SkipReason | None:
        if path.suffix != ".py" or not path.is_relative_to(self.folder):
            return SkipReason.OUTSIDE
        if ownership.is_installed(path, self.folder):
            return SkipReason.INSTALLED
        status = path.stat()
        # root can write anything, so for root it counts that a file is marked read-only in a folder that is not.
        is_marked = path.parent.stat().st_mode & stat.S_IWUSR and not status.st_mode & stat.S_IWUSR
        if is_marked or not (os.access(path, os.W_OK) and os.access(path.parent, os.W_OK)):
            return SkipReason.READ_ONLY
        if status.st_nlink > 1:
            return SkipReason.HARD_LINKS
        has_changed = any(self._start < each <= time.time_ns() for each in (status.st_mtime_ns, status.st_ctime_ns))
        return SkipReason.CHANGED if has_changed else None

    def with_edits(self, edits: Collection[Edit]) -> dict[Path, EditedSource]:
        """Make each file's new text, without writing it. A file that the edits do not fit is skipped."""
        by_file: defaultdict[Path, list[Edit]] = defaultdict(list)
        for edit in edits:
            by_file[Path(edit.file).resolve()].append(edit)
        results = {}
        for path, own in by_file.items():
            try:
                results[path] = splicing.apply(self.texts[path], {edit._replace(file="") for edit in own})
            except splicing.OtherTextError:
                self.skipped[path] = Skip(SkipReason.OTHER_TEXT)
            except (SyntaxError, UnicodeError) as error:
                self.skipped[path] = Skip(SkipReason.UNWRITABLE_EDITS, str(error))
        return results

    def write(self) -> bool:
        """Write the edited files. They have been verified together, so none is written if one has changed meanwhile."""
        with contextlib.ExitStack() as cleanup:
            ready = {path: cleanup.enter_context(_beside(path, text)) for path, text in self.changed().items()}
            saved_meanwhile = [path for path in ready if path.read_bytes() != self.originals[path]]
            self.skipped.update(dict.fromkeys(saved_meanwhile, Skip(SkipReason.CHANGED)))
            for path, new in ready.items() if not saved_meanwhile else ():
                os.replace(new, path)
        return not saved_meanwhile

    def changed(self) -> dict[Path, bytes]:
        """The text of each file that has been edited."""
        return {path: text for path, text in self.texts.items() if text != self.originals[path]}

    def diff(self, texts: Mapping[Path, bytes]) -> bytes:
        return b"".join(line for path in sorted(texts) for line in self._diff_of(path, texts[path]))

    def _diff_of(self, path: Path, text: bytes) -> Iterator[bytes]:
        name = os.fsencode(path.relative_to(self.folder).as_posix())
        name += b"\t" if b" " in name else b""  # This is how git ends such a name.
        old, new = io.BytesIO(self.originals[path]).readlines(), io.BytesIO(text).readlines()
        for line in difflib.diff_bytes(difflib.unified_diff, old, new, b"a/" + name, b"b/" + name):
            yield line if line.endswith(b"\n") else line + b"\n\\ No newline at end of file\n"


@contextlib.contextmanager
def _beside(path: Path, text: bytes) -> Iterator[str]:
    """Write a temporary file that can take the place of `path`, with its owner and mode."""
    descriptor, name = tempfile.mkstemp(dir=path.parent, prefix=".dtype-autofix-")
    try:
        with open(descriptor, "wb") as file:
            file.write(text)
            file.flush()
            os.fsync(descriptor)
        with contextlib.suppress(OSError, AttributeError):  # Only root can keep another's file theirs.
            os.chown(name, path.stat().st_uid, path.stat().st_gid)
        shutil.copymode(path, name)
        yield name
    finally:
        Path(name).unlink(missing_ok=True)
