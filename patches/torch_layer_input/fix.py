"""Casts a layer's input to the dtype of its weights."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from dtype_autofix import notices
from dtype_autofix.tensors import casting, probing, tracing
from dtype_autofix.tensors.calls import Call
from dtype_autofix.wrapping import Change, Function, Wrap, passing_for

from . import PATCH
from .operations import needs_cast

ID = PATCH.id
_FORWARDS = {
    "Linear": "linear",
    "ConvTranspose1d": "conv_transpose",
    "ConvTranspose2d": "conv_transpose",
    "ConvTranspose3d": "conv_transpose",
    "LayerNorm": "layer_norm",
    "GroupNorm": "group_norm",
    "SyncBatchNorm": "batch_norm",
    "modules.batchnorm._BatchNorm": "batch_norm",
    "modules.instancenorm._InstanceNorm": "instance_norm",
}
# Mixes that torch has been found to accept. Under autocast they are the rule, so they need a fast path too.
_accepted: defaultdict[str, set[tuple[Any, ...]]] = defaultdict(set)


def changes(module: ModuleType) -> Iterator[Change]:
    if module is not torch:
        if hasattr(module, "Conv1D"):  # Before transformers 4.18 it was defined elsewhere.
            yield Wrap(module, "Conv1D.forward", functools.partial(_wrap_forward, "addmm"))
        return
    for layer, operation in _FORWARDS.items():
        yield Wrap(nn, f"{layer}.forward", functools.partial(_wrap_forward, operation))
    if hasattr(nn, "RMSNorm"):
        yield Wrap(nn, "RMSNorm.forward", functools.partial(_wrap_forward, "rms_norm"))
    for layer in ("Conv1d", "Conv2d", "Conv3d"):
        yield Wrap(nn, f"{layer}._conv_forward", _wrap_convolution)


def _wrap_forward(operation: str, original: Function) -> Function:
    plain, parameter, is_tracing = Tensor, nn.Parameter, tracing.dynamo_is_tracing
    accepted, autocasts = _accepted[operation], probing.is_any_autocast_enabled
    can_trace = tracing.RELEASE >= (2, 4)  # Older releases of dynamo would break the graph in `examine`.
    examine = tracing.no_frame_of_its_own(_examine_forward, host=original)
    names = ("self", "x" if operation in ("addmm", "rms_norm") else "input")

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if is_tracing():
            if not can_trace:
                return original(self, *args, **kwargs)
        elif args and type(x := args[0]) is plain:
            # Not self.weight, which is slower, and would evaluate a parametrization a second time.
            weight = self._parameters.get("weight")
            if type(weight) is parameter and (
                x.dtype is weight.dtype or (x.dtype, weight.dtype, x.device, autocasts()) in accepted
            ):
                return original(self, *args, **kwargs)
        call = examine(operation, names, self, args, kwargs)
        return original(self, *args, **kwargs) if call is None else call.run(original)

    return passing_for(original, forward)


def _wrap_convolution(original: Function) -> Function:
    """Every convolution, subclasses too, comes through here with its weight already worked out."""
    plain, parameter = Tensor, nn.Parameter
    examine = tracing.no_frame_of_its_own(_examine_convolution, host=original)

    def _conv_forward(self: Any, input: Any, weight: Any, bias: Any) -> Any:
        if type(input) is plain and type(weight) is parameter and input.dtype is weight.dtype:
            return original(self, input, weight, bias)
        call = examine(self, input, weight, bias)
        return original(self, input, weight, bias) if call is None else call.run(original)

    return passing_for(original, _conv_forward)


def _examine_convolution(layer: nn.Module, input: Any, weight: Any, bias: Any) -> Call | None:
    if not _is_fault("conv", input, weight):
        return None
    return _mend(Call(("self", "input"), (layer, input, weight, bias), {}), "input", weight.dtype)


def _examine_forward(
    operation: str, names: tuple[str, str], layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Call | None:
    input = args[0] if args else kwargs.get(names[1])
    weight = _traced_weight(layer, operation) if tracing.dynamo_is_tracing() else _stored_weight(layer)
    if weight is None or not _is_fault(operation, input, weight):
        return None
    if hasattr(layer, "parametrizations"):
        # jit.trace refuses to run while parametrizations are cached.
        return None if torch.jit.is_tracing() else _Parametrized(operation, names, (layer, *args), kwargs)
    return _mend(Call(names, (layer, *args), kwargs), names[1], weight.dtype)


def _traced_weight(layer: nn.Module, operation: str) -> Any:
    """Read as the layer itself does, and in its order: an export names and sorts weights by how they were reached."""
    if hasattr(layer, "parametrizations"):
        return None
    return (layer.bias, layer.weight)[1] if operation == "addmm" else layer.weight


def _stored_weight(layer: nn.Module) -> Any:
    """The tensor that sets the layer's dtype, found without running any of the layer's code."""
    if "parametrizations" in layer._modules and "weight" in layer._modules["parametrizations"]:
        return next(layer._modules["parametrizations"]["weight"].parameters(recurse=False), None)
    if "weight" in layer.__dict__:  # Put there by pruning, weight_norm, FSDP or DataParallel.
        return layer.__dict__["weight"]
    if layer._parameters.get("weight") is not None:
        return layer._parameters["weight"]
    return layer._buffers.get("weight", layer._buffers.get("running_mean"))


def _is_fault(operation: str, input: Any, weight: Any) -> bool:
    if not (casting.is_float(input) and casting.is_float(weight)):
        return False
    if input.dtype is weight.dtype or input.device != weight.device:
        return False
    if needs_cast(input.device, operation, input.dtype, weight.dtype):
        return True
    if not tracing.dynamo_is_tracing():
        _accepted[operation].add((input.dtype, weight.dtype, input.device, probing.is_any_autocast_enabled()))
    return False


def _mend(call: Call, name: str, dtype: torch.dtype) -> Call:
    input = call.get(name)
    mended = casting.cast(input, dtype)
    if mended is None:
        call.refuse(ID, casting.TOO_LARGE)
    else:
        notices.repairing(ID, "a layer's input", input.dtype, dtype, casting.loses_precision(input.dtype, dtype))
        call.set(name, mended)
    return call


class _Parametrized(Call):
    """A parametrization may change the weight's dtype, so only its result can settle whether there is a fault."""

    def __init__(self, operation: str, names: tuple[str, ...], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        super().__init__(names, args, kwargs)
        self.operation = operation

    def run(self, function: Function) -> Any:
        # Cached, because evaluating it twice would advance spectral norm twice, or draw a second dropout mask.
        with parametrize.cached():
            weight = self.get("self").weight
            if _is_fault(self.operation, self.get(self.names[1]), weight):
                _mend(self, self.names[1], weight.dtype)
            return super().run(function)
