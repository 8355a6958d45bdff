"""Seeds a process under `fix`, so that two runs can be compared. It needs only the standard library."""

from __future__ import annotations

import random
from types import ModuleType

from dtype_autofix.core import callsites


def seed() -> int:
    return callsites.rank() or 0


def seed_python() -> None:
    random.seed(seed())


def seed_numpy(module: ModuleType) -> None:
    module.seed(seed())
    module.bit_generator.randbits = random.Random(seed()).getrandbits  # `default_rng()` takes its seed from this.
