"""Runs the checks on each operator, for as long as a command or a block is recording."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from dtype_autofix.context import autocast
from dtype_autofix.core import events
from dtype_autofix.core.tensors import tensors_in
from dtype_autofix.diagnosis import mode, pauses
from dtype_autofix.diagnosis.checks.runner import CheckRunner
from dtype_autofix.diagnosis.layer_outputs import LayerWatch
from dtype_autofix.diagnosis.notes import UNWRITTEN
from dtype_autofix.diagnosis.operators import Operator, OperatorCall, operator_for
from dtype_autofix.diagnosis.plain_tensors import is_plain
from dtype_autofix.diagnosis.state import SharedState, is_a_device_error
from dtype_autofix.intercept.calls import AFTER, Call
from dtype_autofix.numerics import casting
from dtype_autofix.recording.findings import Gap, PatchWarning, RepairSite, Unwatched
from dtype_autofix.recording.locations import absolute
from dtype_autofix.recording.session import Session
from dtype_autofix.recording.sinks import Recorder, RecordFolder, Sink

if TYPE_CHECKING:  # Only `--precision` imports the shadows.
    from dtype_autofix.diagnosis.shadows.audit import PrecisionAudit

_lock = threading.RLock()


def is_open() -> bool:
    return mode.MODE.receiver is not None


def start_recording(folder: RecordFolder, sink: Sink, max_drift: float | None) -> Recording:
    """Start recording on this thread. If a session is open already, the recording shares it.

    With a `max_drift`, the values get shadows.
    """
    with _lock:
        collector = mode.MODE.receiver or Collector(folder)
        assert isinstance(collector, Collector)
        return Recording(collector, Recorder(sink), max_drift)


class Recording:
    """The part of a session that goes into one report: a whole process under the command, or one block."""

    def __init__(self, collector: Collector, recorder: Recorder, max_drift: float | None) -> None:
        self._collector, self.recorder = collector, recorder
        collector.add(self, max_drift)
        self.thread, self.leave_the_mode = threading.get_ident(), mode.enter()

    def shadow_of(self, tensor: torch.Tensor) -> torch.Tensor | None:
        shadows = self._collector.state.shadows
        shadow = shadows.shadow_for(tensor) if shadows and is_plain(tensor) else None
        return shadow and shadow.view_for(tensor)

    def explain(self, error: BaseException) -> None:
        """Record where the odd dtype came from, if the error is about one. An outer recording may never meet it."""
        self._collector.explain(error, self.recorder)

    def stop(self) -> None:
        """Write what is still undecided. The last recording to stop closes the session."""
        with _lock:
            self._collector.remove(self)


class Collector:
    def __init__(self, folder: RecordFolder) -> None:
        self._session = session = Session("diagnose")
        self.state = SharedState(session, folder)
        self._checks = CheckRunner(self.state)
        self._audit: PrecisionAudit | None = None
        self._recordings: list[Recording] = []
        self._earlier_threads = set(threading.enumerate())
        self._may_capture, self._has_compiled = torch.backends.cuda.is_built(), False
        mode.MODE.receiver = self
        session.on_close(setattr, mode.MODE, "receiver", None)
        self._layers = LayerWatch(self.state)
        session.on_close(self.state.notes.clear)
        session.on_new_threads(mode.enter)
        session.on_error(self.explain)
        session.on_fork(self._forget_the_parents_counts)
        session.subscribe(events.fault_subscribers, self._record_fault)
        session.add_to_builtins(
            torch, dict.fromkeys(["tensor", "as_tensor"], "data"), AFTER, self._check_python_numbers, _asks_for_a_half
        )
        pauses.pause_where_needed(session, self._pause)
        session.on_close(self._stop_recordings)
        session.close_at_exit()

    def add(self, recording: Recording, max_drift: float | None) -> None:
        recorder = recording.recorder
        self._recordings.append(recording)
        self.state.recorders += (recorder,)
        running = self._earlier_threads.intersection(threading.enumerate()) - {threading.current_thread()}
        running = set(filter(_may_run_torch, running))
        if running:
            recorder.write(Unwatched(Gap.EARLIER_THREAD, ", ".join(sorted(each.name for each in running))))
        if other := mode.foreign_mode():
            recorder.write(Unwatched(Gap.OTHER_MODE, type(other).__name__))
        if max_drift is not None:
            from dtype_autofix.diagnosis.shadows.audit import PrecisionAudit

            self._layers.shadows = self._audit = self._audit or PrecisionAudit(self.state)
            self._audit.add(recorder, max_drift)

    def remove(self, recording: Recording) -> None:
        if recording not in self._recordings:
            return
        self._recordings.remove(recording)
        # Two tasks of one thread can have blocks that overlap, so the mode stays until the last has ended.
        heir = next((each for each in self._recordings if each.thread == recording.thread), None)
        if heir is None:
            recording.leave_the_mode()
        elif recording.leave_the_mode is mode.leave:
            heir.leave_the_mode = mode.leave
        recorder, resume = recording.recorder, mode.leave()
        self.state.recorders = tuple(each for each in self.state.recorders if each is not recorder)
        try:
            self._checks.write_undecided(recorder)
            if self._audit and not self._audit.remove(recorder):
                self._layers.shadows = self._audit = None
            self._layers.finish(recorder)
            recorder.flush_counts()
        finally:
            resume()
            if not self._recordings:
                self._session.close()

    def _stop_recordings(self) -> None:
        for recording in self._recordings[::-1]:
            recording.stop()

    def run_and_check(self, operator: Operator, args: Any, kwargs: Any) -> Any:
        """Run one operator of the program."""
        if (self._may_capture or self._has_compiled) and self._must_keep_out():
            return operator.run(*args, **kwargs)
        audit, checks = self._audit if self._audit and self._audit.is_running else None, self._checks
        end_turn = audit and audit.take_a_turn()
        try:
            call = OperatorCall(operator, args, kwargs) if audit or operator.written else None
            rows = checks.before_op(call) if call and operator.written else None
            result, readers = audit.run(call, self._run) if audit and call else (self._run(operator, args, kwargs), [])
            if rows is None and checks.is_an_ordinary_gradient(operator, result):
                checks.check_a_gradient(operator, args, kwargs, result, readers)
            else:
                checks.after_op(call or OperatorCall(operator, args, kwargs), rows, result, readers)
            return result
        finally:
            if end_turn:
                end_turn()

    def _must_keep_out(self) -> bool:
        if self._may_capture and pauses.is_capturing():
            self.state.has_missed_operators = True
            self.state.write(Unwatched(Gap.CUDA_GRAPHS))
            return True
        return self._has_compiled and pauses.is_in_a_compiled_backward()

    def _run(self, operator: Operator, args: Any, kwargs: Any) -> Any:
        try:
            return operator.run(*args, **kwargs)
        except Exception as error:
            self._checks.origins.remember_refusal(error, OperatorCall(operator, args, kwargs))
            raise

    def before_an_unchecked_operator(self, function: Any, args: Any) -> None:
        if "c10d" in getattr(function, "namespace", ""):
            self.state.safely(self._note_as_written, args)
        if self._audit:
            self._audit.before_an_unchecked_operator(function, args)

    def _note_as_written(self, args: Any) -> None:
        for notes in map(self.state.notes.notes_for, filter(is_plain, tensors_in(args))):
            if notes and notes.tag is UNWRITTEN:
                notes.tag = None

    def run_on_a_subclass(self, kind: type, operator: Operator, args: Any, kwargs: Any) -> Any:
        """What a subclass does is not seen. A plain result, as from a quantized weight, is checked for inf and NaN."""
        self.state.write(Unwatched(Gap.SUBCLASS, kind.__name__))
        result = operator.run(*args, **kwargs)
        if type(result) is torch.Tensor and not (operator.is_a_view or operator.written or self._must_keep_out()):
            self.state.safely(self._checks.after_a_subclass, OperatorCall(operator, args, kwargs), result)
        return result

    def explain(self, error: BaseException, recorder: Recorder | None = None) -> None:
        if is_a_device_error(error):
            self.state.report(Unwatched(Gap.DEVICE_ERROR), recorder=recorder)
        for symptom in self.state.safely(self._checks.origins_of, error) or ():
            self.state.report(symptom, recorder=recorder)

    def _record_fault(self, fault: events.Fault) -> None:
        fault = fault._replace(site=absolute(fault.site))
        if isinstance(fault.event, events.Diagnostic):
            self.state.write(PatchWarning(fault.as_plain_data(), time.time()), fault[:2])
        else:
            for recorder in self.state.recorders:
                recorder.count(RepairSite(fault.patch, fault.site))

    def _forget_the_parents_counts(self) -> None:
        for recorder in self.state.recorders:
            recorder.forget_counts()

    def _pause(self, gap: Gap) -> Callable[[], Any]:
        self.state.write(Unwatched(gap))
        self._has_compiled = self.state.has_missed_operators = True
        if self.state.shadows:
            self.state.shadows.have_let_values_out = True
        resumes = mode.leave(), self._layers.pause()
        return lambda: [resume() for resume in resumes]

    def _check_python_numbers(self, constructor: Call) -> None:
        """Python's numbers are rounded before any operator runs, so that is checked as if it were a cast."""
        if not isinstance(constructor.get("data"), (int, float, list, tuple, range)) or self._must_keep_out():
            return
        resume, cast = mode.leave(), operator_for(torch.ops.aten._to_copy.default)
        assert cast
        try:
            result = constructor.result.detach()
            exact = constructor.replace(dtype=torch.float64, device="cpu").run().detach()
            call = OperatorCall(cast, (exact.to(result.device, torch.float32),), {"dtype": result.dtype})
            call.is_under_autocast = autocast.is_on()
            readers = self._audit.run(call, lambda *_: result)[1] if self._audit and self._audit.is_running else []
            self._checks.after_op(call, None, result, readers)
        except Exception as error:  # A rule may pass on a lack of memory, and a check may not.
            self.state.check_failed(error)
        finally:
            resume()


def _asks_for_a_half(*_: Any, dtype: Any = None, **__: Any) -> bool:
    return dtype in casting.HALVES and mode.is_on()


def _may_run_torch(thread: threading.Thread) -> bool:
    """Not those of a notebook's kernel, or of a progress bar."""
    code = getattr(thread, "_target", None) or thread
    return not str(getattr(code, "__module__", "")).startswith(("ipykernel.", "IPython.", "tqdm."))
