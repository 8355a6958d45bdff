"""Prepares a process of `fix`: its seeds, eager execution, and in a rerun the guard."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import random
import subprocess
from types import ModuleType
from typing import Any

SEED = "DTYPE_AUTOFIX_SEED"
"""The command draws it once, and gives it to each of its runs."""
COPY = "DTYPE_AUTOFIX_COPY"
"""In a rerun: the temporary folder and the user's own, on a line each."""
EDITED_FUNCTIONS = "DTYPE_AUTOFIX_EDITED"
"""In a rerun: the functions of torch whose results are to be compared."""


def begin() -> list[str]:
    """Run as Python starts, so that the program's own seeds win. Return the modules that `watch` has to hear of."""
    random.seed(seed())
    _follow_children_with_their_own_environment()
    if COPY not in os.environ:
        return ["numpy.random"]
    from dtype_autofix.fix import guard

    guard.install(*os.environ[COPY].split("\n"))
    return ["numpy.random", "safetensors"]


def watch() -> None:
    from dtype_autofix.core import engine

    engine.when_imported("numpy.random", _seed_numpy)
    engine.when_imported("torch", lambda torch: torch.manual_seed(seed()) and None)
    engine.when_imported("torch._dynamo", _run_eagerly)
    if COPY in os.environ:
        from dtype_autofix.fix import guard

        engine.when_imported("torch", guard.wrap_torch)
        engine.when_imported("safetensors", guard.wrap_safetensors)


@functools.cache
def seed() -> int:
    """This process's seed. Each process of a run has its own, and the same one in every run."""
    folder, rank, number = os.environ.get("DTYPE_AUTOFIX_SESSION", "").partition(":")[2], os.environ.get("RANK", ""), 0
    with contextlib.suppress(OSError):  # A process may outlive the command, which removes the folder.
        for number in itertools.count() if folder else ():
            with contextlib.suppress(FileExistsError), open(os.path.join(folder, f"seed-{rank}-{number}"), "xb"):
                break
    return random.Random(f"{os.environ.get(SEED)} {rank} {number}").getrandbits(32)


def _follow_children_with_their_own_environment() -> None:
    """Without the command's variables, a Python that the program starts would be neither watched nor guarded."""
    start: Any = subprocess.Popen.__init__
    ours = {name: value for name, value in os.environ.items() if name.startswith("DTYPE_AUTOFIX_")}

    @functools.wraps(start)
    def with_our_variables(self: Any, args: Any, *more: Any, env: Any = None, **options: Any) -> None:
        program = args[0] if isinstance(args, (list, tuple)) and args else ""
        if env is not None and os.path.basename(os.fsdecode(program)).startswith("python"):
            env = {**ours, **env}
        start(self, args, *more, **options, **({} if env is None else {"env": env}))

    subprocess.Popen.__init__ = with_our_variables  # type: ignore[method-assign]


def _seed_numpy(module: ModuleType) -> None:
    module.seed(seed())
    module.bit_generator.randbits = random.Random(-seed() - 1).getrandbits  # `default_rng()` takes its seed from this.


def _run_eagerly(dynamo: ModuleType) -> None:
    """A graph has no source to edit. TORCHDYNAMO_DISABLE would also take `_orig_mod` out of a checkpoint's keys."""
    if hasattr(dynamo, "set_stance"):
        dynamo.set_stance("force_eager")
    else:
        dynamo.config.disable = True
