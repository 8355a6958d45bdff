"""What all the checks of one session share: the notes about tensors, locations, and the way to report."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Hashable
from types import FrameType
from typing import Any, Protocol

import torch
from torch import Tensor

from dtype_autofix.core import callsites
from dtype_autofix.diagnosis.forward_locations import ForwardLocations
from dtype_autofix.diagnosis.notes import NoteTable, Origin
from dtype_autofix.diagnosis.operators import OperatorCall
from dtype_autofix.diagnosis.plain_tensors import is_plain
from dtype_autofix.intercept.guard import warn_of_failure
from dtype_autofix.recording.findings import Detection, Gap, Symptom, Unwatched, with_models_named
from dtype_autofix.recording.locations import Locator
from dtype_autofix.recording.records import Location, SharedPaths
from dtype_autofix.recording.session import Session
from dtype_autofix.recording.sinks import Recorder, RecordFolder
from dtype_autofix.source import ownership, stack


class Shadows(Protocol):
    """What the checks need of the shadows, which only `--precision` imports."""

    have_let_values_out: bool

    def shadow_for(self, tensor: Tensor) -> Any: ...

    def give_up(self, tensor: Tensor) -> None: ...


def is_collating(location: Location) -> bool:
    """Whether the call was made by the DataLoader's function that joins samples into a batch."""
    return location.library is not None and location.library.file.endswith("collate.py")


def _is_no_library(frame: FrameType) -> bool:
    """Nobody looks for a fault in torch's own frames, or in Python's."""
    module, file = stack.module_name(frame), frame.f_code.co_filename
    if module.partition(".")[0] == "torch":
        return not module.endswith(".collate")
    return file.startswith("<") or ownership.is_of_the_standard_library(file)


def is_a_device_error(error: BaseException) -> bool:
    """After one of these, such as a failed assertion on a GPU, nothing more can be read from the device."""
    return isinstance(error, RuntimeError) and str(error).startswith(("CUDA error", "HIP error"))


class SharedState:
    def __init__(self, session: Session, folder: RecordFolder) -> None:
        self.session, self.folder = session, folder
        self.notes, self.locator = NoteTable(), Locator(_is_no_library, self._note_shared_paths)
        self.forward_locations = ForwardLocations(self.location_of)
        self.recorders: tuple[Recorder, ...] = ()
        """One for the command, and one for each open block."""
        self.shadows: Shadows | None = None
        self.has_missed_operators = False
        """Whether some code, such as a compiled model, has run unwatched. It may have used half precision."""
        self._shared_paths: frozenset[str] = frozenset()

    def report(self, found: Symptom | Unwatched, when: float | None = None, recorder: Recorder | None = None) -> None:
        """Record a finding, for all recorders or one. `when` is the time of its cause, if it has had to wait."""
        when = when or time.time()
        for each in (recorder,) if recorder else self.recorders:
            if when < each.start_time:
                continue
            if isinstance(found, Unwatched):
                each.write(found)
            else:
                symptom = with_models_named(found, self._shared_paths)
                each.write(Detection(symptom, when, callsites.rank()), symptom.key)

    def _note_shared_paths(self, shared: SharedPaths) -> None:
        """The report needs them too, for the findings that were made before the second model ran."""
        self._shared_paths |= shared.paths
        self.write(shared)

    def write(self, record: Any, key: Hashable = None) -> None:
        for recorder in self.recorders:
            recorder.write(record, key)

    def safely(self, function: Callable[..., Any], *args: Any) -> Any:
        """Run a part of a check where no function mode sees it. If it fails, that is recorded, and it gives None."""
        try:
            with torch._C.DisableTorchFunction():
                return function(*args)
        except Exception as error:
            self.check_failed(error)
            return None

    def check_failed(self, error: Exception) -> None:
        if is_a_device_error(error):
            return self.write(Unwatched(Gap.DEVICE_ERROR))
        warn_of_failure("diagnose", error)
        return self.write(Unwatched(Gap.FAILED_CHECK))

    def origin_of(self, tensor: Tensor) -> Origin | None:
        with torch._C.DisableTorchFunction():
            origin = self.notes.notes_for(tensor).origin if is_plain(tensor) else None
            return origin if origin and origin.dtype is tensor.dtype else None

    def location_of(self, call: OperatorCall) -> Location:
        if call.location is None:
            call.location = self._forward_location() if call.is_backward else self.locator.here()
        return call.location

    def _forward_location(self) -> Location:
        return _in_backward(self.forward_locations.of_the_running_node() or self.locator.here())


@functools.lru_cache(maxsize=4096)
def _in_backward(location: Location) -> Location:
    return location._replace(is_backward=True)
