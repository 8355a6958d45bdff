"""Notices the first use of any tracer. Until then, the hottest builtins need not look for one."""

from __future__ import annotations

import functools
from types import ModuleType

from dtype_autofix.core import engine
from dtype_autofix.intercept import builtins, targets
from dtype_autofix.intercept.calls import BEFORE

# Each kind of tracing begins by calling one of these. Older releases lack some.
_STARTS = {
    "torch.jit._trace": "_create_interpreter_name_lookup_fn",
    "torch._subclasses.fake_tensor": "FakeTensorMode.__init__",
    "torch.utils.checkpoint": "create_selective_checkpoint_contexts",
}


def watch() -> None:
    for name, path in _STARTS.items():
        engine.when_imported(name, functools.partial(_watch, path))


def _watch(path: str, module: ModuleType) -> None:
    if hasattr(module, path.partition(".")[0]):
        owner, name, _ = targets.resolve(module, path)
        targets.add_internal_hook(owner, name, BEFORE, builtins.expect_tracers)
