"""Makes a process repeatable, so that two runs can be compared, and records the error that ends it."""

from __future__ import annotations

import atexit
import random
import sys
import threading
import time
import traceback
from types import ModuleType

from dtype_autofix.core import callsites, engine
from dtype_autofix.fix.watch import records
from dtype_autofix.intercept import targets
from dtype_autofix.intercept.calls import BEFORE


def watch() -> None:
    random.seed(_seed())
    engine.when_imported("numpy.random", _seed_numpy)
    engine.when_imported("torch", _watch_torch)
    atexit.register(lambda: _record(getattr(sys, "last_value", None), is_of_a_thread=False))
    targets.add_internal_hook(threading, "excepthook", BEFORE, lambda call: _record(call.args[0].exc_value, True))


def _seed() -> int:
    return callsites.rank() or 0


def _seed_numpy(module: ModuleType) -> None:
    module.seed(_seed())
    module.bit_generator.randbits = random.Random(_seed()).getrandbits  # `default_rng()` takes its seed from this.


def _watch_torch(torch: ModuleType) -> None:
    from dtype_autofix.fix.watch import start

    torch.manual_seed(_seed())
    start.watch()


def _record(error: BaseException | None, is_of_a_thread: bool) -> None:
    if error is not None and not isinstance(error, SystemExit):
        lines = [line.strip() for line in str(error).splitlines() if line.strip()] or [""]
        # The error of a worker comes with its traceback as the message.
        text = lines[-1] if "Traceback (most" in str(error) else f"{type(error).__name__}: {lines[0]}"
        places = [(frame.filename, frame.lineno) for frame in traceback.extract_tb(error.__traceback__)]
        records.write("error", text=text[:300], places=places, time=time.time(), is_of_a_thread=is_of_a_thread)
