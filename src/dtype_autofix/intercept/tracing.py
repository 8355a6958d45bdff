"""What torch is doing around a call: tracing it, casting it or watching it."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from dtype_autofix.core import gates

_RELEASE = gates.release(torch.__version__)
RELEASE = _RELEASE.release if _RELEASE else (sys.maxsize,)
_SYMBOLIC = ("FakeTensor", "FunctionalTensor")
_CHECKPOINTING = ("_CachingTorchDispatchMode", "_CachedTorchDispatchMode")


def is_symbolic(value: Any) -> bool:
    return type(value).__name__ in _SYMBOLIC


def tracer(operands: list[Any]) -> str | None:
    if torch._C._is_tracing():
        return "jit"
    if any(map(is_symbolic, operands)) or _graph_recorder():
        return "graph"
    return "checkpoint" if any(type(mode).__name__ in _CHECKPOINTING for mode in _dispatch_modes()) else None


def _dispatch_modes() -> Iterator[Any]:
    return map(torch._C._get_dispatch_stack_at, range(torch._C._len_torch_dispatch_stack()))


def _graph_recorder() -> Any:
    return next((mode.tracer for mode in _dispatch_modes() if type(mode).__name__ == "ProxyTorchDispatchMode"), None)


def drop_refused_node() -> None:
    """make_fx records an operator before it runs, and would keep one that was refused."""
    if recorder := _graph_recorder():
        node = next(iter(reversed(recorder.graph.nodes)), None)
        if node and node.op == "call_function" and not node.users and "val" not in node.meta:
            recorder.graph.erase_node(node)


def compiler_backend() -> str | None:
    """The name of the backend of the torch.compile that is running in this thread, if one is."""
    translator = dynamo_translator()
    return translator and str(getattr(translator.output.compiler_fn, "__name__", ""))


def dynamo_translator() -> Any:
    converter = sys.modules.get("torch._dynamo.symbolic_convert")
    return getattr(getattr(converter, "tls", None), "current_tx", None)


def keeps_torchs_kernels() -> bool:
    """Inductor writes its own kernels for all but products, convolutions and attention, and they take any mix."""
    return compiler_backend() != "inductor"


def values_are_hidden(tensor: Tensor) -> bool:
    return is_symbolic(tensor) or tensor.is_meta or (tensor.is_cuda and torch.cuda.is_current_stream_capturing())


def autocast_dtype(device_type: str) -> torch.dtype | None:
    if RELEASE >= (2, 4):
        enabled = torch._C._is_autocast_available(device_type) and torch.is_autocast_enabled(device_type)
        return torch.get_autocast_dtype(device_type) if enabled else None
    if device_type == "cpu":
        return torch.get_autocast_cpu_dtype() if torch.is_autocast_cpu_enabled() else None
    return torch.get_autocast_gpu_dtype() if torch.is_autocast_enabled() else None
