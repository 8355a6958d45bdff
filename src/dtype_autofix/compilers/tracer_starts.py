"""Notices the first use of any tracer or device mesh. Until then, the hottest builtins need not look for one."""

from __future__ import annotations

import functools
from types import ModuleType

from dtype_autofix.intercept import builtins, targets
from dtype_autofix.intercept.calls import BEFORE, Decide
from dtype_autofix.intercept.hooks import PERMANENT

# Each begins by calling one of these. Older releases lack some.
_STARTS = {
    "torch.jit._trace": ("_create_interpreter_name_lookup_fn", builtins.expect_tracers),
    "torch._subclasses.fake_tensor": ("FakeTensorMode.__init__", builtins.expect_tracers),
    "torch.utils.checkpoint": ("create_selective_checkpoint_contexts", builtins.expect_tracers),
    "torch.distributed.device_mesh": ("DeviceMesh.__init__", builtins.expect_shards),
}


def watch() -> None:
    for name, (path, expect) in _STARTS.items():
        PERMANENT.when_imported(name, functools.partial(_watch, path, expect))


def _watch(path: str, expect: Decide, module: ModuleType) -> None:
    if hasattr(module, path.partition(".")[0]):
        owner, name, _ = targets.resolve(module, path)
        PERMANENT.add(owner, name, BEFORE, expect)
