"""Joins the layers when the first watched library has been imported."""

from __future__ import annotations

import threading
from types import ModuleType
from typing import cast

from dtype_autofix.advice import crashes
from dtype_autofix.core import engine, events, registry
from dtype_autofix.core.public import Status
from dtype_autofix.output import counts, notices

_first_call = threading.Lock()


def library_imported(module: ModuleType | None, watched: set[str]) -> None:
    """`watched` is the import hook's set of module names. The engine adds the ones that the patches need."""
    settings = registry.current_settings()
    if settings.mode == "off" and not settings.findings_file:
        return
    engine.watch_through(watched)
    if _first_call.acquire(blocking=False):
        events.warning_subscribers.append(notices.warn)
        events.fault_subscribers.extend([counts.add, notices.announce])
        if settings.log_folder:
            from dtype_autofix.output import log

            events.fault_subscribers.append(log.add)
        for problem in registry.problems():
            events.internal_warning(problem)
        crashes.watch()
        if settings.findings_file:
            engine.when_imported("torch", _start_diagnose)
        if settings.fix_file:
            from dtype_autofix.fix.watch import process

            process.watch()
        engine.when_imported("torch", _register_wrappers)  # Last, since diagnose wraps builtins too.
    engine.modules_imported(module)


def _start_diagnose(torch: ModuleType) -> None:
    from dtype_autofix.diagnose import start

    start.watch_this_process()


def _register_wrappers(torch: ModuleType) -> None:
    from dtype_autofix.compilers import graphs, originals, tables, torchscript, tracer_starts  # They need torch.
    from dtype_autofix.intercept import bound_methods

    if originals.by_wrapper():
        tracer_starts.watch()
        bound_methods.keep_bound_in_copies()
        for compiler in tables, torchscript, graphs:
            compiler.register_wrappers()


def status(is_installed: bool) -> Status:
    fired = counts.by_patch()
    states = {name: engine.state_of(name, is_installed) for name in registry.patch_ids()}
    patches = {name: {**state._asdict(), "fired": fired[name]} for name, state in states.items()}
    return cast("Status", {"mode": registry.current_settings().mode, "installed": is_installed, "patches": patches})
