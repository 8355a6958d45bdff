"""Runs an operator on shadows. Most need only their float32 kernel, and this module has the exceptions."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from dtype_autofix.diagnosis.operators import OperatorCall, as_list
from dtype_autofix.diagnosis.shadows import fused_attention

MOVES_WEIGHTS = "cudnn_rnn_flatten_weight"
"""It moves an RNN's weights into one buffer, which its schema does not declare."""
_CUDNN_RNN = ("cudnn_rnn", "cudnn_rnn_backward")
_WORK_SPACE = frozenset(["workspace", "reserve", "reserveSpace"])
"""A forward leaves these for its backward, in a layout that depends on the dtype."""
_WITH_PRODUCTS = ("mm", "mv", "conv", "rnn", "attention", "linear", "dot", "cdist")
_PRECISION_SETTINGS = [("generic", "all")] + [
    (backend, kind) for backend in ("cuda", "mkldnn") for kind in ("all", "matmul", "conv", "rnn")
]
"""Each takes its value from an earlier one, unless it has been set itself. Setting it would end that for good."""
_precision_of = getattr(torch._C, "_get_fp32_precision_getter", None)


def can_run(call: OperatorCall) -> bool:
    name = call.operator.name
    if name in _CUDNN_RNN:
        return not (call.by_name()["dropout"] and call.by_name()["train"])
    if not _WORK_SPACE.isdisjoint(call.operator.parameters) and any(
        each.numel() for each in call.tensors_called(list(_WORK_SPACE))
    ):
        return False
    return name == "native_dropout" or call.can_run_again()


def run(wide: OperatorCall, returned: Any) -> Sequence[Any] | None:
    """The results of a call on shadows, or None if there is no float32 kernel. `returned` is the program's result."""
    name = wide.operator.name
    if name == "native_dropout":  # It returns the program's own mask.
        input, p, is_training = wide.args
        return [input * returned[1] / (1 - p if p < 1 and is_training is not False else 1)]
    if name == "binary_cross_entropy":  # A shadow of 1.0000001 would trip an assertion that leaves a GPU unusable.
        wide.args = [*(each.nan_to_num().clamp(0, 1) for each in wide.args[:2]), *wide.args[2:]]
    if not (_has_products(name) and _may_use_tf32(name)):
        return wide.run()
    with _without_tf32():
        if name.startswith("scaled_dot_product") and wide.args[0].is_cuda:
            return fused_attention.written_out(name, wide.by_name())
        return _cudnn_rnn(wide) if name in _CUDNN_RNN else wide.run()


@functools.cache
def _has_products(name: str) -> bool:
    return any(map(name.__contains__, _WITH_PRODUCTS))


def _may_use_tf32(name: str) -> bool:
    """A plain matrix product does so only on request."""
    if not (_precision_of and name.endswith("mm")):
        return True
    return any(_precision_of(backend, "matmul") in ("tf32", "bf16") for backend in ("cuda", "mkldnn"))


@contextlib.contextmanager
def _without_tf32() -> Iterator[None]:
    """TF32 has float16's 10 bits, and is the default for cuDNN. Other threads' operators are waiting meanwhile."""
    with contextlib.ExitStack() as undo:
        if _precision_of:
            for backend, kind in _PRECISION_SETTINGS:
                if (value := _precision_of(backend, kind)) != "ieee":
                    torch._C._set_fp32_precision_setter(backend, kind, "ieee")
                    undo.callback(torch._C._set_fp32_precision_setter, backend, kind, value)
        else:
            undo.callback(torch._C._set_cudnn_allow_tf32, torch._C._get_cudnn_allow_tf32())
            undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            torch._C._set_cudnn_allow_tf32(False)
            torch.set_float32_matmul_precision("highest")
        yield


def _cudnn_rnn(wide: OperatorCall) -> Sequence[Any]:
    """The weights need a float32 buffer of their own, and backward needs the work space of a float32 forward."""
    given, forward = wide.by_name(), torch.ops.aten._cudnn_rnn.default
    weights = given["weight"] = [each.clone() for each in given["weight"]]
    layout = map(given.get, ["mode", "hidden_size", "proj_size", "num_layers", "batch_first", "bidirectional"])
    given["weight_buf"] = torch._cudnn_rnn_flatten_weight(
        weights, given["weight_stride0"], given["input"].size(-1), *layout
    )
    results = forward(*(given[each.name] for each in forward._schema.arguments))
    if wide.operator.name == "cudnn_rnn":
        return results[:3]
    given["output"], given["reserve"] = results[0], results[3]
    return as_list(wide.operator.kernel(*given.values()))
