"""Joins the layers when the first watched library has been imported."""

from __future__ import annotations

import contextlib
import functools
import threading
from types import ModuleType
from typing import cast

from dtype_autofix.advice import crashes
from dtype_autofix.core import engine, events, registry
from dtype_autofix.core.gates import has_release
from dtype_autofix.core.public import Status
from dtype_autofix.core.settings import SessionRequest, Settings
from dtype_autofix.intercept import targets
from dtype_autofix.intercept.hooks import PERMANENT
from dtype_autofix.output import counts, notices

_first_call = threading.Lock()


def library_imported(module: ModuleType | None, watched: set[str], is_installed: bool) -> None:
    """`watched` is the import hook's set of module names. The engine adds the ones that the patches need."""
    settings = registry.current_settings()
    engine.watch_through(watched)
    if is_installed and (settings.mode != "off" or settings.session) and _first_call.acquire(blocking=False):
        _start(settings)
    engine.modules_imported(module)


def _start(settings: Settings) -> None:
    engine.start_patching()
    events.warning_subscribers.append(notices.warn)
    events.fault_subscribers.extend([counts.add, notices.announce])
    if settings.log_folder:
        from dtype_autofix.output import log

        events.fault_subscribers.append(log.add)
    for problem in registry.problems():
        events.internal_warning(problem)
    crashes.watch()
    engine.when_imported("torch", _register_wrappers)
    if request := settings.session:
        if request.kind == "fix":
            from dtype_autofix.fix import launch

            launch.watch()
        engine.when_imported("torch", lambda torch: _open_session(request))


def _register_wrappers(torch: ModuleType) -> None:
    from dtype_autofix.compilers import registration, tracer_starts  # They need torch.

    if targets.wrapped_builtins():
        tracer_starts.watch()
        registration.register_wrappers(PERMANENT)


@functools.cache  # torch may be reloaded.
def _open_session(request: SessionRequest) -> None:
    """Start watching a process of `dtype-autofix diagnose` or `fix`. The session closes itself at exit."""
    from dtype_autofix.recording.findings import Gap, Unwatched
    from dtype_autofix.recording.sinks import Recorder, RecordFolder

    folder = RecordFolder(request.folder)
    if has_release("torch", "<2.0"):
        if request.kind != "fix":
            Recorder(folder.append).write(Unwatched(Gap.OLD_TORCH))
        return
    from dtype_autofix.recording.steps import Steps

    closing, shadow_of = contextlib.ExitStack(), None
    if request.kind == "diagnose" or request.max_drift:
        from dtype_autofix.diagnosis import collector
        from dtype_autofix.reports import live

        # `fix` says at its end which findings are left.
        store = live.print_log_and_store if request.kind == "diagnose" else live.log_and_store
        recording = collector.start_recording(folder, functools.partial(store, folder.append), request.max_drift)
        closing.callback(recording.stop)
        shadow_of = recording.shadow_of
    if request.kind == "fix":
        from dtype_autofix.fix.trace import tracer

        closing.callback(tracer.start(folder.append, lasts_until_exit=True, shadow_of=shadow_of).close)
    Steps(request.steps, request.run, folder.append, closing.close).watch()


def status(is_installed: bool) -> Status:
    fired = counts.by_patch()
    states = {name: engine.state_of(name, is_installed) for name in registry.patch_ids()}
    patches = {name: {**state._asdict(), "fired": fired[name]} for name, state in states.items()}
    return cast("Status", {"mode": registry.current_settings().mode, "installed": is_installed, "patches": patches})
