"""Tells whether a cast may move to before a call, by making the call once more on copies of its operands."""

from __future__ import annotations

import contextlib
import threading
import warnings
from collections.abc import Collection, Hashable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dtype_autofix.core.tensors import tensors_in
from dtype_autofix.fix.records import CallId
from dtype_autofix.fix.trace.graph import is_followed
from dtype_autofix.intercept.calls import Call
from dtype_autofix.numerics import casting, operands
from dtype_autofix.recording import samples

# A few times the rounding of one cast. float32's is wider, since standardizing a column amplifies it, and is fine.
_TOLERANCES = {torch.float32: 1e-5, torch.float16: 4e-3, torch.bfloat16: 2e-2}
_SAMPLE_SIZE = 8192
_LARGEST_TO_COPY = 2**20
"""A call may write to a small operand that is not its first, as a norm does to its running statistics."""
_VIEWS_AND_COPIES = """
    __getitem__ __iter__ unbind split chunk narrow select index_select view reshape flatten squeeze unsqueeze
    transpose permute T mT expand contiguous detach clone cat stack
"""
_ONLY_MOVE_VALUES = frozenset(_VIEWS_AND_COPIES.split())
# Others, such as collectives and custom operators, may do more than compute their result.
_PURE_MODULES = (None, "torch", "torch._tensor", "torch.functional", "torch.nn.functional", "torch.nn.init")


class Sample(NamedTuple):
    """Enough of a result to compare it. The whole of it may be a GPU's logits."""

    dtype: torch.dtype
    shape: torch.Size
    values: Tensor

    @classmethod
    def of(cls, tensor: Tensor) -> Sample:
        return cls(tensor.dtype, tensor.shape, samples.sample_of(tensor.detach(), _SAMPLE_SIZE).to("cpu", copy=True))


class _ThreadState(threading.local):
    is_on_trial = False


class Trials:
    def __init__(self) -> None:
        self._thread = _ThreadState()
        self._tried: set[Hashable] = set()

    def is_running(self) -> bool:
        return self._thread.is_on_trial

    def is_due(self, call: CallId, value: Hashable) -> bool:
        """Any batch may amplify a cast, so each use is tried, except one that only picks from a data set."""
        was_tried = (call, value) in self._tried
        self._tried.add((call, value))
        return not (was_tried and call.function in _ONLY_MOVE_VALUES)

    def result_of(self, call: Call, cast: Collection[Tensor] = (), dtype: Any = None) -> list[Sample]:
        """Repeat a call with some operands cast. The list is empty if that fails, gives no tensor, or is not safe."""
        if not is_safe_to_repeat(call):
            return []
        with contextlib.suppress(Exception), self._unnoticed(call):
            if dtype is torch.bool and not all(((each == 0) | (each == 1)).all() for each in cast):
                return []
            copies = {id(each): each.detach().to(dtype, copy=True) for each in cast}
            written = tensors_in(operands.first_of(call) if is_in_place(call) else None)
            copies.update({id(each): each.detach().clone() for each in written if id(each) not in copies})
            repeated = call.replace({place: _copied(each, copies) for place, each in operands.by_place(call).items()})
            result = repeated.run()
            results = tensors_in(operands.first_of(repeated) if is_in_place(call) else _as_a_tuple(result))
            return list(map(Sample.of, results))
        return []

    @contextlib.contextmanager
    def _unnoticed(self, call: Call) -> Iterator[None]:
        """Keep the program's random streams and its warnings as they are."""
        devices = {each.device for each in tensors_in(list(operands.by_place(call).values()))}
        devices.update([torch.device(call.kwargs["device"])] if call.kwargs.get("device") is not None else [])
        with contextlib.ExitStack() as undo, torch.no_grad(), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            undo.callback(torch.set_rng_state, torch.get_rng_state())
            for device in devices:
                if hasattr(module := getattr(torch, device.type, None), "get_rng_state"):
                    which = () if device.type == "mps" else (device,)  # It has one device, and old releases take none.
                    undo.callback(module.set_rng_state, module.get_rng_state(*which), *which)  # type: ignore[union-attr]
            self._thread.is_on_trial = True
            undo.callback(setattr, self._thread, "is_on_trial", False)
            yield


def is_in_place(call: Call) -> bool:
    return operands.is_in_place(call) or call.function.__name__ == "__setitem__" or bool(call.kwargs.get("inplace"))


def is_safe_to_repeat(call: Call) -> bool:
    module = getattr(call.function, "__module__", None)
    if not (module in _PURE_MODULES or str(module).startswith("torch._C.")) or "dist" in str(module):
        return False
    writes_to_a_weight = is_in_place(call) and not is_followed(operands.first_of(call))
    return not writes_to_a_weight and all(call.kwargs.get(name) is None for name in ("generator", "out"))


def _as_a_tuple(result: Any) -> Any:
    return tuple(result) if isinstance(result, tuple) else result


def _copied(value: Any, copies: dict[int, Tensor]) -> Any:
    if type(value) in (list, tuple):
        return type(value)(_copied(item, copies) for item in value)
    is_small = isinstance(value, Tensor) and value.numel() <= _LARGEST_TO_COPY
    if is_small and not isinstance(value, torch.nn.Parameter) and id(value) not in copies:
        copies[id(value)] = value.detach().clone()
    return copies.get(id(value), value)


def agree(wanted: list[Sample], got: list[Sample], source: torch.dtype, target: torch.dtype) -> bool:
    """Whether a trial's results are those of the call, after an operand was cast from `source` to `target`.

    A result of the operand's dtype is followed further, so it may be rounded. Any other has to stay as it is.
    """
    if not wanted or [each.shape for each in wanted] != [each.shape for each in got]:
        return False
    tolerance = _TOLERANCES[target] if source in casting.FLOATS else 0
    with contextlib.suppress(RuntimeError):
        return all(
            _is_close(want, other, tolerance) if want.dtype is source else _is_the_same(want.values, other.values)
            for want, other in zip(wanted, got)
        )
    return False


def _is_the_same(want: Tensor, got: Tensor) -> bool:
    return want.dtype is got.dtype and bool(((want == got) | (want.isnan() & got.isnan())).all())


def _is_close(wanted: Sample, sample: Sample, tolerance: float) -> bool:
    """Each column is compared by itself, since one of large numbers would hide the ruin of the others."""
    want, got = wanted.values.double(), sample.values.double()
    is_alike = (want == got) | (want.isnan() & got.isnan())
    errors, sizes = (want - got).masked_fill(is_alike, 0), want.nan_to_num(0, 0, 0)
    width, step = (
        samples.columns_in(wanted.shape, len(want)),
        samples.positions(wanted.shape.numel(), _SAMPLE_SIZE).step,
    )
    columns = torch.arange(len(want), device="cpu") * step % width
    errors, sizes = (want.new_zeros(width).index_add(0, columns, each.square()) for each in (errors, sizes))
    return bool((errors <= tolerance**2 * sizes).all())
