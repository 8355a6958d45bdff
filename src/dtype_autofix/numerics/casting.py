"""The casting rules that every patch follows."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C._functorch import is_functorch_wrapped_tensor

from dtype_autofix.context import autocast, dynamo, shards, tracers
from dtype_autofix.core.events import Repair
from dtype_autofix.core.tensors import in_pieces
from dtype_autofix.numerics import values

HALVES = (torch.float16, torch.bfloat16)
FLOATS = (*HALVES, torch.float32, torch.float64)
"""Not float8, whose tensors mean nothing without their scales."""
INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
IDS = (*INTEGERS, *(getattr(torch, name) for name in ("uint16", "uint32") if hasattr(torch, name)))
"""Token files are stored in these too, although torch has few kernels for them."""

LARGEST_THAT_IS_ZERO_IN_FLOAT16 = 2.0**-25
LAST_WHOLE_FLOAT32 = 2**24
"""Up to here, float32 holds every whole number."""

_BFLOAT16_MAX = torch.finfo(torch.bfloat16).max
_PLAIN = (Tensor, torch.nn.Parameter)
_PARTS = {torch.complex64: torch.float32, torch.complex128: torch.float64}
_METHODS = dict(zip(FLOATS, ["half", "bfloat16", "float", "double"]))

TOO_LARGE = ("the cast would turn finite values into inf.", "scale the values down, or compute in their own dtype.")


def is_plain(value: Any) -> bool:
    """Quantized, nested and other subclasses have dtype rules of their own, so no patch touches them."""
    if shards.is_awaited(value):
        return is_plain(value.elem)
    is_a_subclass = type(value) not in _PLAIN
    if is_a_subclass and (shards.is_sharded(value) or not tracers.is_symbolic(value)):
        return False
    # Dynamo meets no strided nested tensors, and asking would leave a node in its graph.
    return value.layout is torch.strided and (dynamo.is_tracing() or not value.is_nested)


def is_castable(value: Any) -> bool:
    """Plain, or a DTensor of plain parts. A rule that accepts one has to decide alike on every rank."""
    return is_plain(shards.local(value))


def is_float(value: Any) -> bool:
    return is_castable(value) and value.dtype in FLOATS


def is_complex(value: Any) -> bool:
    return is_plain(value) and value.dtype in _PARTS


def is_float16_on_the_cpu(input: Any = None, *_: Any, **__: Any) -> bool:
    """Also a rule's `when`, for a call's first argument."""
    return isinstance(input, Tensor) and input.dtype is torch.float16 and input.is_cpu


def may_be_an_image(tensor: Tensor) -> bool:
    """With values above 1 it is one, and may not have been scaled. Otherwise it is a mask."""
    return tensor.dtype is torch.uint8 and tensor.dim() >= 3


def loses_precision(source: torch.dtype, target: torch.dtype) -> bool:
    if source not in FLOATS:
        return False
    target = _PARTS.get(target, target)
    return source is not target and target is not torch.float64 and not (target is torch.float32 and source in HALVES)


def can_overflow(source: torch.dtype, target: torch.dtype) -> bool:
    return loses_precision(source, target) and source is not torch.float16


def waits_for_the_device(source: torch.dtype, target: torch.dtype) -> bool:
    """Whether `to` has to read the values."""
    return can_overflow(source, target) and (source, target) != (torch.float32, torch.bfloat16)


def repair_of(subject: str, source: torch.dtype, target: torch.dtype) -> Repair:
    return Repair(subject, source, target, loses_precision(source, target))


def repair_of_layer(operand: str, source: torch.dtype, target: torch.dtype) -> Repair:
    """The repair that casts a layer's "input", "bias" or the like to the dtype of its weights."""
    return repair_of(f"a layer's {operand}", source, target)._replace(layer_operand=operand)


@functools.cache
def to(dtype: torch.dtype) -> Callable[[Tensor], Tensor]:
    """A cast between floats, which never makes a finite value infinite. Where it would, the rule declines."""
    convert = getattr(Tensor, _METHODS[dtype])  # These are quicker than `to`, which has many signatures to try.
    risky = [source for source in FLOATS if waits_for_the_device(source, dtype)]

    def cast(tensor: Tensor) -> Tensor:
        if dtype is torch.bfloat16 and tensor.dtype is torch.float32:
            return _saturated_bfloat16(tensor)
        if tensor.dtype not in risky:
            return convert(tensor)
        result = convert(values.readable(tensor))
        if _has_finite_sum(result):
            return result
        verdicts = [(new.isinf() == old.isinf()).all() for new, old in _pieces_of(result, tensor)]
        return values.require(torch.stack(verdicts).all(), result, *TOO_LARGE)

    return cast


def _saturated_bfloat16(tensor: Tensor) -> Tensor:
    """Only masks lie beyond bfloat16's range, so they are saturated, and the device is not waited for."""
    if shards.is_partial(tensor):  # Its terms are no masks, and clamp would add them up.
        return tensor.bfloat16()
    if len(_pieces_of(tensor)) == 1 and not shards.is_sharded(tensor):
        saturated = _clamped(tensor.detach() if tensor.requires_grad else tensor).bfloat16()
        if not tensor.requires_grad:
            return saturated
        result = tensor.bfloat16()  # Unlike clamp, the cast keeps no operand for backward.
        return torch.where(result.isinf(), saturated, result)
    # On shards, `where` would add up a gradient that the cast leaves in terms.
    result = tensor.bfloat16()
    for new, old in _pieces_of(result.detach(), tensor.detach()):
        new.copy_(_clamped(old))
    return result


def _clamped(tensor: Tensor) -> Tensor:
    """The second term is lost in the rounding of a finite value, and brings inf back."""
    return tensor.clamp(-_BFLOAT16_MAX, _BFLOAT16_MAX).add_(tensor, alpha=2.0**-100)


def _pieces_of(*tensors: Tensor) -> list[Sequence[Tensor]]:
    """A compiler needs no pieces to save memory, and a trace would keep their number."""
    first = tensors[0]
    is_recorded = type(first) not in _PLAIN or torch._C._is_tracing() or is_functorch_wrapped_tensor(first)
    return [tensors] if is_recorded or tracers.graph_recorder() else list(in_pieces(tensors))


def _has_finite_sum(tensor: Tensor) -> bool:
    """This settles nearly every call in one pass."""
    total = None if tracers.values_are_hidden(tensor) else values.read(tensor.sum())
    return total is not None and math.isfinite(total)


def after_autocast(tensor: Tensor) -> torch.dtype:
    """The dtype that an operand has once autocast has lowered it, in an operator that autocast lowers."""
    lowered = autocast.dtype_on(tensor.device.type)
    return lowered if lowered and tensor.dtype in FLOATS and tensor.dtype is not torch.float64 else tensor.dtype


def is_sure_to_be_refused(first: Tensor, second: Tensor) -> bool:
    """For an operator that wants one dtype. Other devices have kernels of their own, and some of those promote."""
    return first.device.type in ("cpu", "cuda") and after_autocast(first) is not after_autocast(second)


def rounds_integers(tensor: Tensor, dtype: torch.dtype) -> bool:
    """Whether a cast to a float dtype may change one of the tensor's integers. float32 is exact up to 2**24."""
    if tensor.dtype not in IDS or torch.iinfo(tensor.dtype).max <= 2 / torch.finfo(dtype).eps:
        return False
    if not values.can_be_read(tensor):
        return True
    return not all(values.read((each.to(dtype).to(each.dtype) == each).all()) for (each,) in _pieces_of(tensor))
