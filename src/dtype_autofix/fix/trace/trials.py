"""Tells whether a cast may move to before a call, by making the call once more on copies of its operands."""

from __future__ import annotations

import contextlib
import math
import threading
import warnings
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterator
from typing import Any

import torch
from torch import Tensor

from dtype_autofix.core.tensors import tensors_in
from dtype_autofix.fix.trace.graph import is_followed
from dtype_autofix.intercept.calls import Call
from dtype_autofix.numerics import casting, operands, values

# A few times the rounding of one cast. float32's is wider, since standardizing a column amplifies it, and is fine.
_TOLERANCES = {torch.float32: 1e-5, torch.float16: 4e-3, torch.bfloat16: 2e-2}
_FEWEST_ROWS = 8
# Others, such as collectives and custom operators, may do more than compute their result.
_PURE_MODULES = (None, "torch", "torch._tensor", "torch.functional", "torch.nn.functional", "torch.nn.init")


class _ThreadState(threading.local):
    is_on_trial = False


class Trials:
    def __init__(self) -> None:
        self._thread = _ThreadState()
        self._calls: Counter[Hashable] = Counter()
        self._tried: defaultdict[Hashable, set[tuple[str, int]]] = defaultdict(set)

    def is_running(self) -> bool:
        return self._thread.is_on_trial

    def is_due(self, use: Hashable, tensor: Tensor) -> bool:
        """A use is tried at its 1st, 4th and 16th call and so on, and whenever the operand's magnitude changes."""
        self._calls[use] += 1
        largest = values.read(_largest_in(tensor.detach())) if tensor.numel() else 0
        stages = {("calls", (self._calls[use].bit_length() + 1) // 2), ("largest", math.frexp(largest or 0)[1] // 4)}
        is_new = not stages <= self._tried[use]
        self._tried[use] |= stages
        return is_new

    def result_of(self, call: Call, cast: Collection[Tensor] = (), dtype: Any = None) -> list[Tensor]:
        """Repeat a call with some operands cast. The list is empty if that fails, gives no tensor, or is not safe."""
        if not _is_safe_to_repeat(call):
            return []
        with contextlib.suppress(Exception), self._unnoticed(call):
            if dtype is torch.bool and not all(((each == 0) | (each == 1)).all() for each in cast):
                return []
            copies = {id(each): each.detach().to(dtype, copy=True) for each in cast}
            repeated = call.replace({place: _copied(each, copies) for place, each in operands.by_place(call).items()})
            result = repeated.run()
            return list(tensors_in(operands.first_of(repeated) if is_in_place(call) else _as_a_tuple(result)))
        return []

    @contextlib.contextmanager
    def _unnoticed(self, call: Call) -> Iterator[None]:
        """Keep the program's random stream and its warnings as they are."""
        devices = {each.device for each in tensors_in(list(operands.by_place(call).values())) if each.is_cuda}
        self._thread.is_on_trial = True
        try:
            with torch.random.fork_rng(list(devices)), torch.no_grad(), warnings.catch_warnings():
                warnings.simplefilter("ignore")
                yield
        finally:
            self._thread.is_on_trial = False


def is_in_place(call: Call) -> bool:
    return operands.is_in_place(call) or call.function.__name__ == "__setitem__" or bool(call.kwargs.get("inplace"))


def _is_safe_to_repeat(call: Call) -> bool:
    module = getattr(call.function, "__module__", None)
    if not (module in _PURE_MODULES or str(module).startswith("torch._C.")) or "dist" in str(module):
        return False
    writes_to_a_weight = is_in_place(call) and not is_followed(operands.first_of(call))
    return not writes_to_a_weight and all(call.kwargs.get(name) is None for name in ("generator", "out"))


def _largest_in(tensor: Tensor) -> Tensor:
    return (tensor if tensor.is_floating_point() else tensor.float()).abs().max()


def _as_a_tuple(result: Any) -> Any:
    return tuple(result) if isinstance(result, tuple) else result


def _copied(value: Any, copies: dict[int, Tensor]) -> Any:
    if type(value) in (list, tuple):
        return type(value)(_copied(item, copies) for item in value)
    if isinstance(value, Tensor) and not isinstance(value, torch.nn.Parameter) and id(value) not in copies:
        copies[id(value)] = value.detach().clone()
    return copies.get(id(value), value)


def agree(wanted: list[Tensor], got: list[Tensor], source: torch.dtype, target: torch.dtype) -> bool:
    """Whether a trial's results are those of the call, after an operand was cast from `source` to `target`.

    A result of the operand's dtype is followed further, so it may be rounded. Any other has to stay as it is.
    """
    if not wanted or [each.shape for each in wanted] != [each.shape for each in got]:
        return False
    tolerance = _TOLERANCES[target] if source in casting.FLOATS else 0
    with contextlib.suppress(RuntimeError), torch.no_grad():
        return all(
            _is_close(want, other, tolerance) if want.dtype is source else _is_the_same(want, other)
            for want, other in zip(wanted, got)
        )
    return False


def _is_the_same(want: Tensor, got: Tensor) -> bool:
    return want.dtype is got.dtype and bool(((want == got) | (want.isnan() & got.isnan())).all())


def _is_close(want: Tensor, got: Tensor, tolerance: float) -> bool:
    """Each column is compared by itself, since one of large numbers would hide the ruin of the others."""
    want, got = want.cpu().double(), got.cpu().double()
    is_alike = (want == got) | (want.isnan() & got.isnan())
    errors, sizes = (want - got).masked_fill(is_alike, 0), want.nan_to_num(0, 0, 0)
    is_a_table = want.dim() > 1 and want.numel() >= _FEWEST_ROWS * want.size(-1) > 0
    errors, sizes = (each.reshape(-1, want.size(-1) if is_a_table else 1).norm(dim=0) for each in (errors, sizes))
    return bool((errors <= tolerance * sizes).all())
