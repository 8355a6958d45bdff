"""Takes the mean and the spread of bools and integers, as NumPy does."""

from __future__ import annotations

import functools
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from dtype_autofix.authoring import (
    Call,
    Change,
    Plan,
    Repair,
    casting,
    dtype_name,
    information,
    on_refusal,
    shards,
    spellings,
    values,
)

_MEANS, _SPREADS = "mean nanmean", "std var std_mean var_mean"
_BITS_THAT_FLOAT64_DROPS = 2**11
_SUBTRACT_FIRST = "float64 would round these integers, so take the spread of (x - x.min()).double()."


def changes(module: ModuleType) -> list[Change]:
    table = spellings(torch, f"{_MEANS} {_SPREADS}", "input dim")
    return [on_refusal(torch, table, _compute_in_floats, will_refuse=_is_of_whole_numbers)]


def _is_of_whole_numbers(call: Call) -> bool:
    tensor = call.get("input")
    names_a_dtype = call.kwargs.get("dtype") is not None or call.kwargs.get("out") is not None
    return casting.is_castable(tensor) and tensor.dtype in (torch.bool, *casting.IDS) and not names_a_dtype


def _compute_in_floats(call: Call) -> Plan | None:
    if not _is_of_whole_numbers(call):
        return None
    tensor, name = call.get("input"), call.function.__name__
    dtype = torch.float64 if torch.get_default_dtype() is torch.float64 else torch.float32
    if "mean" in name and tensor.dtype in casting.IDS and torch.iinfo(tensor.dtype).max > casting.LAST_WHOLE_FLOAT32:
        tensor, dtype = _with_room_for_the_mean(tensor, dtype)
    repair = Repair(f"the operand of {name}", tensor.dtype, dtype, cast="{}.float()", is_a_mismatch=False)
    if dtype is torch.float64 or casting.rounds_integers(tensor, dtype):
        is_rounded = dtype is torch.float32 and "_" not in name  # The others return two tensors.
        repair = repair._replace(cast="{}.double()", result_cast="{}.float()" if is_rounded else "")
        repair = repair._replace(by_hand=f"float32 would round these integers, so write x.double().{name}().")
    widened, mean = tensor.float() if tensor.device.type == "mps" else tensor.double(), None
    # On shards, the mean would be one more collective.
    if tensor.dtype is torch.int64 and name in _SPREADS.split() and not shards.is_sharded(tensor):
        mean = widened.mean(_dimensions(call), keepdim=True)
        widened = _centred(tensor, mean)
        if casting.rounds_integers(tensor, torch.float64):
            repair = repair._replace(cast="", by_hand=_SUBTRACT_FIRST)
    return Plan([repair], call=call.replace(input=widened), finish=functools.partial(_finish, dtype, mean))


def _with_room_for_the_mean(tensor: Tensor, dtype: torch.dtype) -> tuple[Tensor, torch.dtype]:
    """The mean of Unix times has to be float64, or subtracting it leaves nothing. One beyond float64 is declined."""
    if shards.is_sharded(tensor):  # No rank can see every value.
        return tensor, torch.float64
    if not tensor.numel():
        return tensor, dtype
    largest = information.largest_magnitude(tensor.long())
    if values.read(largest > casting.LAST_WHOLE_FLOAT32) and not tensor.is_mps:  # A graph cannot choose its dtype.
        dtype = torch.float64
    reason = f"the integers are too large for their mean to be exact in {dtype_name(dtype)}."
    by_hand = "take the mean of (x - x.min()).double(), and keep x.min() apart."
    return values.require(largest <= int(2 / torch.finfo(dtype).eps), tensor, reason, by_hand), dtype


def _dimensions(call: Call) -> Any:
    """NumPy's `axis` works too, and a bool in the place of `dim` is `unbiased`."""
    given = call.kwargs.get("axis", call.get("dim"))
    return None if isinstance(given, bool) else given


def _centred(tensor: Tensor, mean: Tensor) -> Tensor:
    """Times in nanoseconds differ in bits that float64 drops, so those are added once the mean has been taken off."""
    low = tensor.fmod(_BITS_THAT_FLOAT64_DROPS)
    return (tensor - low).to(mean.dtype) - mean + low


def _finish(dtype: torch.dtype, mean: Tensor | None, result: Any) -> Any:
    if isinstance(result, Tensor):
        return result.to(dtype)
    spread, own_mean = result
    return spread.to(dtype), (own_mean if mean is None else mean.reshape(own_mean.shape)).to(dtype)
