"""Makes a process repeatable, so that two runs can be compared, and records the error that ends it."""

from __future__ import annotations

import atexit
import random
import sys
import time
import traceback
from types import ModuleType

from dtype_autofix.core import callsites, engine
from dtype_autofix.fix.watch import records


def watch() -> None:
    random.seed(_seed())
    engine.when_imported("numpy.random", _seed_numpy)
    engine.when_imported("torch", _watch_torch)
    atexit.register(_record_error)


def _seed() -> int:
    return callsites.rank() or 0


def _seed_numpy(module: ModuleType) -> None:
    module.seed(_seed())
    module.bit_generator.randbits = random.Random(_seed()).getrandbits  # `default_rng()` takes its seed from this.


def _watch_torch(torch: ModuleType) -> None:
    from dtype_autofix.fix.watch import start

    torch.manual_seed(_seed())
    start.watch()


def _record_error() -> None:
    error, trace = getattr(sys, "last_value", None), getattr(sys, "last_traceback", None)
    if error is not None:
        lines = [line.strip() for line in str(error).splitlines() if line.strip()] or [""]
        # The error of a worker comes with its traceback as the message.
        text = lines[-1] if "Traceback (most" in str(error) else f"{type(error).__name__}: {lines[0]}"
        places = [(frame.filename, frame.lineno) for frame in traceback.extract_tb(trace)]
        records.write("error", text=text[:300], places=places, time=time.time())
