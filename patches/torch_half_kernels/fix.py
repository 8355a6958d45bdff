"""Computes in float32 what torch has no half-precision kernel for."""

from __future__ import annotations

import functools
import threading
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from dtype_autofix.authoring import (
    Call,
    Change,
    Function,
    Plan,
    Repair,
    before,
    casting,
    has_release,
    on_refusal,
    operands,
    spellings,
    tensors_in,
    tracers,
)

from . import constructors, sparse, tables

_FASTER = "load the model in float32, or move it to a GPU. Either is far faster than float16 on this CPU."
_BINOMIAL = {"binomial": "count prob generator"}
_last_draw = threading.local()
_RUNNING_STATISTICS = {"batch_norm": (3, 4), "instance_norm": (3, 4)}


def changes(module: ModuleType) -> list[Change]:
    def where_refused(table: dict[str, str], decide: Function) -> Change:
        names = " ".join(names for releases, names in table.items() if has_release("torch", releases))
        return on_refusal(torch, spellings(torch, names), decide, is_last_resort=True)

    # These draw a seed before they refuse, so a second try would draw other numbers.
    dropouts = spellings(torch, tables.DROPOUTS, "input p train") if has_release("torch", "<2.2") else {}
    return [
        where_refused(tables.STAY_FLOAT32, _widen),
        where_refused(tables.COME_BACK, _widen_and_cast_back),
        where_refused(tables.SPARSE_PRODUCTS, sparse.widen),
        where_refused(tables.CONSTRUCTORS, constructors.make_in_float32),
        before(torch, dropouts, _widen_dropout, when=_drops_float16, is_an_operator=True),
        before(torch, _BINOMIAL, _note_random_state, when=_has_half_counts),
        on_refusal(torch, _BINOMIAL, _widen_and_rewind),
    ]


def _drops_float16(input: Any = None, p: float = 0, train: bool = False) -> bool:
    return train and 0 < p < 1 and casting.is_float16_on_the_cpu(input) and input.numel() > 0


def _widen_dropout(call: Call) -> Plan | None:
    plan = _widen_and_cast_back(call)
    return plan and plan._replace(averts=(RuntimeError,))


def _has_half_counts(count: Any = None, *_: Any, **__: Any) -> bool:
    return casting.is_plain(count) and count.dtype in casting.HALVES and not tracers.values_are_hidden(count)


def _note_random_state(call: Call) -> None:
    """CUDA's binomial moves the generator on before it refuses a dtype, and releases differ in what they refuse."""
    count = call.get("count")
    default = torch.cuda.default_generators[count.device.index] if count.is_cuda else torch.default_generator
    generator = call.get("generator") or default
    _last_draw.rewind = functools.partial(generator.set_state, generator.get_state())


def _widen_and_rewind(call: Call) -> Plan | None:
    plan, rewind = _widen(call), vars(_last_draw).pop("rewind", None)
    return plan and plan._replace(commit=rewind if _has_half_counts(call.get("count")) else None)


def _half_of(call: Call) -> torch.dtype | None:
    """Mixed floats are another fault. But a scalar, and the scales of fake quantization, may be float32."""
    if "without overflow" in str(call.error):  # It would come back as inf.
        return None
    dtypes = {each.dtype for each in operands.floats_of(call) if each.dim() or each.dtype is not torch.float32}
    if "fake_quantize" in call.function.__name__:
        dtypes.discard(torch.float32)
    is_one_half = len(dtypes) == 1 and dtypes <= set(casting.HALVES)
    return dtypes.pop() if is_one_half and call.kwargs.get("out") is None else None


def _subject(call: Call) -> str:
    return f"the operands of {call.function.__name__.strip('_')}, which has no kernel for them"


def _widen(call: Call) -> Plan | None:
    if not (half := _half_of(call)):
        return None
    repair = Repair(_subject(call), half, torch.float32, is_a_mismatch=False)
    casts = operands.casts(call, torch.float32)
    if call.function.__name__ != "view_as_complex":
        return Plan([repair], replayed_casts=casts)
    from dtype_autofix.authoring import view_copies  # A healthy program does not pay for this import.

    view_copies.require_unnoticed(operands.first_of(call), is_an_array=False)
    return Plan([repair], call=call.with_casts(casts))  # No replay: a helper's next caller may write to the result.


def _widen_and_cast_back(call: Call) -> Plan | None:
    if not (half := _half_of(call)):
        return None
    is_slow = half is torch.float16 and has_release("torch", "<2.3") and operands.floats_of(call)[0].is_cpu
    by_hand, then = (_FASTER, "") if is_slow else ("", f"Then cast the result back with .to({half}).")
    repairs = [Repair(_subject(call), half, torch.float32, by_hand=by_hand, then=then, is_a_mismatch=False)]
    casts, first = operands.casts(call, torch.float32), next(tensors_in(operands.first_of(call)), None)
    finish = functools.partial(_cast_back, half if first is None else first.dtype)
    written = (0,) if operands.is_in_place(call) else _RUNNING_STATISTICS.get(call.function.__name__, ())
    if not written and not is_slow and call.function.__name__ not in tables.RETURN_SEVERAL.split():
        repairs = [repairs[0]._replace(result_cast="{}.to({dtype})")]
    if not written:
        return Plan(repairs, replayed_casts=casts, finish=finish)
    widened = call.with_casts(casts)

    def write_back(result: Any) -> Any:
        for place in casts.keys() & set(written):
            call.args[place].copy_(widened.args[place])
        return call.args[0] if operands.is_in_place(call) else finish(result)

    return Plan(repairs, call=widened, finish=write_back)


def _cast_back(dtype: torch.dtype, result: Any) -> Any:
    """Indices keep their dtype."""
    if isinstance(result, tuple):
        return type(result)([_cast_back(dtype, each) for each in result])
    return result.to(dtype) if isinstance(result, Tensor) and result.is_floating_point() else result
