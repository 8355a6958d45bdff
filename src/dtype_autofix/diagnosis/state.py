"""What all the checks of one session share: the notes about tensors, locations, and the way to report."""

from __future__ import annotations

import array
import time
from collections.abc import Callable, Hashable
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from dtype_autofix.core import callsites
from dtype_autofix.diagnosis.notes import NoteTable, Origin
from dtype_autofix.diagnosis.operators import OperatorCall
from dtype_autofix.diagnosis.plain_tensors import is_plain
from dtype_autofix.intercept.guard import warn_of_failure
from dtype_autofix.recording.findings import Detection, Gap, Symptom, Unwatched
from dtype_autofix.recording.locations import Locator
from dtype_autofix.recording.records import Location
from dtype_autofix.recording.session import Session
from dtype_autofix.recording.sinks import Recorder, RecordFolder
from dtype_autofix.source import stack

_MOST_NODES = 2**17
_next_node_number = getattr(torch._C._autograd, "_get_sequence_nr", None)
_running_node = torch._C._current_autograd_node


def is_in_backward() -> bool:
    """Whether a gradient is being computed. A checkpoint's forward runs inside backward too, but with gradients on."""
    return _running_node() is not None and not torch.is_grad_enabled()


def is_collating(location: Location) -> bool:
    """Whether the call was made by the DataLoader's function that joins samples into a batch."""
    return location.library is not None and location.library.file.endswith("collate.py")


def _is_part_of_torch(frame: FrameType) -> bool:
    module = stack.module_name(frame)
    return module.partition(".")[0] == "torch" and not module.endswith(".collate")


def detection_of(symptom: Symptom, when: float | None = None) -> Detection:
    return Detection(symptom, when or time.time(), callsites.rank())


class SharedState:
    def __init__(self, session: Session, folder: RecordFolder) -> None:
        self.session, self.folder = session, folder
        self.notes, self.locator = NoteTable(), Locator(_is_part_of_torch)
        self.recorders: tuple[Recorder, ...] = ()
        """One for the command, and one for each open block."""
        self.has_shadows = False
        self._node_numbers = array.array("q", [-1]) * _MOST_NODES
        self._forward_locations: list[Location | None] = [None] * _MOST_NODES

    def report(self, symptom: Symptom, when: float | None = None) -> None:
        """Record a finding. `when` is the time of its cause, if it has had to wait for a consequence."""
        detection = detection_of(symptom, when)
        for recorder in self.recorders:
            if detection.time >= recorder.start_time:
                recorder.write(detection, symptom.key)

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
        warn_of_failure("diagnose", error)
        self.write(Unwatched(Gap.FAILED_CHECK))

    def origin_of(self, tensor: Tensor) -> Origin | None:
        with torch._C.DisableTorchFunction():
            origin = self.notes.notes_for(tensor).origin if is_plain(tensor) else None
            return origin if origin and origin.dtype is tensor.dtype else None

    def location_of(self, call: OperatorCall) -> Location:
        if call.location is None:
            call.location = self._forward_location() if call.is_backward else self.locator.here()
        return call.location

    def remember_for_backward(self, call: OperatorCall) -> None:
        """Keep the location of autograd's newest node, which it has made by the time that the mode sees an operator."""
        number = _next_node_number() - 1 if _next_node_number else -1
        if call.inputs and number >= 0 and self._node_numbers[slot := number % _MOST_NODES] != number:
            self._node_numbers[slot], self._forward_locations[slot] = number, self.location_of(call)

    def _forward_location(self) -> Location:
        number = _running_node()._sequence_nr() if _next_node_number else -2
        slot = number % _MOST_NODES
        known = self._forward_locations[slot] if self._node_numbers[slot] == number else None
        site, layer, library, _ = known or self.locator.here()
        return Location(site, layer, library, is_backward=True)
