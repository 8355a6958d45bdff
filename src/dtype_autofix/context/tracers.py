"""What is recording a call, and whether its tensors have values."""

from __future__ import annotations

import traceback
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from dtype_autofix.context import shards
from dtype_autofix.core.gates import has_release

MODES_SEE_INDEXING = has_release("torch", ">=2.4")
"""Whether `x[index]` and `x[index] = y` reach a function mode."""
_SYMBOLIC = ("FakeTensor", "FunctionalTensor")
_CHECKPOINTING = ("_CachingTorchDispatchMode", "_CachedTorchDispatchMode")


def is_symbolic(value: Any) -> bool:
    return type(shards.local(value)).__name__ in _SYMBOLIC


def tracer_of(operands: list[Any]) -> str | None:
    if torch._C._is_tracing():
        return "jit"
    if any(map(is_symbolic, operands)) or graph_recorder():
        return "graph"
    if any(map(shards.is_sharded, operands)):
        return "shards"
    return "checkpoint" if any(type(mode).__name__ in _CHECKPOINTING for mode in _dispatch_modes()) else None


def _dispatch_modes() -> Iterator[Any]:
    return map(torch._C._get_dispatch_stack_at, range(torch._C._len_torch_dispatch_stack()))


def graph_recorder() -> Any:
    """The tracer of the make_fx that is recording operators now, if one is."""
    return next((mode.tracer for mode in _dispatch_modes() if type(mode).__name__ == "ProxyTorchDispatchMode"), None)


def is_checkpointings_own(error: BaseException) -> bool:
    """Selective checkpointing raises inside an operator when its rerun differs. That is no refusal of the operands."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    return frame.f_globals.get("__name__") == "torch.utils.checkpoint"


def drop_refused_node() -> None:
    """make_fx records an operator before it runs, and would keep one that was refused."""
    if recorder := graph_recorder():
        node = next(iter(reversed(recorder.graph.nodes)), None)
        if node and node.op == "call_function" and not node.users and "val" not in node.meta:
            recorder.graph.erase_node(node)


def values_are_hidden(tensor: Tensor) -> bool:
    return is_symbolic(tensor) or tensor.is_meta or (tensor.is_cuda and torch.cuda.is_current_stream_capturing())
