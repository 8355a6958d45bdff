"""Runs the command again in a throwaway copy of the folder, and reads its records as if it had run in place."""

from __future__ import annotations

import contextlib
import dataclasses
import enum
import os
import re
import shutil
import stat
import tempfile
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from dtype_autofix.fix import guard, launch
from dtype_autofix.fix.runs import RecordedRun
from dtype_autofix.fix.snapshot import ChangedDataError, Snapshot
from dtype_autofix.recording.sinks import Records

Start = Callable[[list[str], Mapping[str, str], str, int], tuple[Records, int, bool]]
"""Runs a command with variables, a folder and stdin. It gives the records, the status, and whether a signal came."""


class Hindrance(enum.Enum):
    NO_COPY = enum.auto()
    CHANGED_DATA = enum.auto()
    WRITES_OUTSIDE = enum.auto()
    READS_A_PIPE = enum.auto()
    LOST_RECORDS = enum.auto()


class CannotRerunError(Exception):
    def __init__(self, hindrance: Hindrance, detail: object = "") -> None:
        self.hindrance, self.detail = hindrance, str(detail)


class Reruns:
    def __init__(self, command: list[str], folder: Path, root: str, start: Start) -> None:
        """Take the snapshot, so this comes before the first run. `root` is an empty temporary folder."""
        self._command, self._folder, self._root, self._start = command, str(folder), root, start
        self._snapshot, self._copy_error = Snapshot(folder, root), None
        try:
            self._snapshot.keep_copies()
        except OSError as error:
            self._copy_error = error
        self._stdin_position = _position_in_stdin()
        # The shell may know the folder by a path that goes through a link.
        spellings = {
            self._folder,
            *(each for each in [os.environ.get("PWD", "")] if each and Path(each).resolve() == folder),
        }
        self._the_folder = re.compile(rf"(?<![\w./-])({'|'.join(map(re.escape, spellings))})(?![^/\\:;,'\" ])")

    @classmethod
    @contextlib.contextmanager
    def prepared(cls, command: list[str], folder: Path, start: Start) -> Iterator[Reruns]:
        root = os.path.realpath(tempfile.mkdtemp(prefix="dtype-autofix-"))
        try:
            yield cls(command, folder, root, start)
        finally:
            shutil.rmtree(root, ignore_errors=True)

    def run(self, edited: Mapping[Path, bytes], functions: Collection[str]) -> RecordedRun:
        try:
            if self._copy_error:
                raise self._copy_error
            self._snapshot.restore(edited)
            shutil.rmtree(scratch := os.path.join(self._root, "tmp"), ignore_errors=True)
            os.mkdir(scratch)
        except ChangedDataError as error:
            raise CannotRerunError(Hindrance.CHANGED_DATA, error) from None
        except OSError as error:
            raise CannotRerunError(Hindrance.NO_COPY, error) from None
        variables = {
            **{name: self._in_the_copy(value) for name, value in os.environ.items()},
            **dict.fromkeys(["TMPDIR", "TEMP", "TMP", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"], scratch),
            "PYTHONDONTWRITEBYTECODE": "1",
            "DTYPE_AUTOFIX_LOG": "",
            launch.COPY: f"{self._root}\n{self._folder}",
            launch.EDITED_FUNCTIONS: " ".join(functions),
        }
        with self._stdin() as stdin:
            command = list(map(self._in_the_copy, self._command))
            records, status, was_interrupted = self._start(command, variables, self._snapshot.copy, stdin)
            if was_interrupted:
                raise KeyboardInterrupt
        if (stopped := Path(self._root, guard.STOPPED)).exists():
            raise CannotRerunError(Hindrance.WRITES_OUTSIDE, os.fsdecode(stopped.read_bytes().partition(b"\n")[0]))
        run = RecordedRun(Records(map(self._in_place, records)), status)
        if run.has_lost_records:
            raise CannotRerunError(Hindrance.LOST_RECORDS)
        return run

    def _in_the_copy(self, text: str) -> str:
        return self._the_folder.sub(lambda _: self._snapshot.copy, text)

    def _in_place(self, part: Any) -> Any:
        """A record, or a part of one, with the paths of the user's folder for those of the copy."""
        if isinstance(part, str):
            return part.replace(os.path.join(self._root, "copy") + os.sep, Path(self._folder).anchor)
        if dataclasses.is_dataclass(part):
            return type(part)(**{name: self._in_place(each) for name, each in vars(part).items()})  # type: ignore[misc]
        if not isinstance(part, tuple) or type(next(iter(part), None)) is float:
            return part
        return getattr(type(part), "_make", tuple)(map(self._in_place, part))

    @contextlib.contextmanager
    def _stdin(self) -> Iterator[int]:
        """What came through a pipe is gone. One byte in another pipe shows whether the program wants it."""
        if self._stdin_position is not None:
            with contextlib.suppress(OSError):  # A terminal has no position.
                os.lseek(0, self._stdin_position, os.SEEK_SET)
            yield 0
            return
        reading, writing = os.pipe()
        os.write(writing, b"\n")
        os.close(writing)
        with open(reading, "rb", buffering=0) as pipe:
            yield reading
            if not pipe.read(1):
                raise CannotRerunError(Hindrance.READS_A_PIPE)


def _position_in_stdin() -> int | None:
    """None for input that cannot be given twice."""
    with contextlib.suppress(OSError):
        mode = os.fstat(0).st_mode
        return os.lseek(0, 0, os.SEEK_CUR) if stat.S_ISREG(mode) else 0 if stat.S_ISCHR(mode) else None
    return None
