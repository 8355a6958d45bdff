"""Follows one call of torch: what it does with the values that it is given, and which values it makes."""

from __future__ import annotations

import ast
import functools
import threading
from collections.abc import Iterable
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from dtype_autofix.core.tensors import base_of, tensors_in
from dtype_autofix.edits.scope import Scope
from dtype_autofix.fix.watch import aliases, digests, flow, offers, places, records, trials
from dtype_autofix.fix.watch.flow import Offer, Value
from dtype_autofix.intercept.calls import Call
from dtype_autofix.numerics import casting, operands

_SHARE_MEMORY = ("from_numpy", "frombuffer", "as_tensor", "asarray", "detach")
_thread = threading.local()
_dtype_reads: set[tuple[places.Place, Value]] = set()


def current() -> Step | None:
    return getattr(_thread, "step", None)


def may_begin() -> bool:
    """Not inside another step or a trial, and not where a tracer or a dispatch mode would see our own calls."""
    return not (current() or trials.is_running() or torch._C._len_torch_dispatch_stack() or torch._C._is_tracing())


class Step:
    def __init__(self, call: Call, name: str) -> None:
        self.call, self.name = call, name
        self.place, _ = places.here(name)
        self.tensors = list(tensors_in(list(operands.by_place(call).values())))
        self.values = {id(tensor): flow.of(tensor) for tensor in self.tensors}
        self.cures: dict[Value, torch.dtype] | None = None
        """Once the call has been repaired: the dtype with which each odd value would need no repair."""
        self.strays: list[Tensor] = []
        """Odd operands that the repair left as they were, and widened the others to."""
        self._is_first = digests.is_first(self.place) and "empty" not in name
        if self._is_first:
            records.write("line", file=self.place.file, line=self.place.line)
            digests.record(self.place, self.tensors, is_a_source=False)
        self._ends: list[tuple[Value, torch.dtype]] = []
        """The casts that leave the result just as it is, as `.bool()` leaves the sum of a mask."""
        self._failures = list(self._try_casts())

    def __enter__(self) -> None:
        self._outer, _thread.step = current(), self

    def __exit__(self, *_: Any) -> None:
        _thread.step = self._outer

    def _followed(self) -> list[tuple[Tensor, Value]]:
        return [(tensor, value) for tensor in self.tensors if (value := self.values[id(tensor)])]

    def _try_casts(self) -> Iterable[tuple[Value, torch.dtype]]:
        """Before the call, which may write to its operands."""
        wanted = functools.cache(functools.partial(trials.result_of, self.call))
        for tensor, value in self._followed():
            aliases.check(tensor)
            if tensor.requires_grad and tensor.is_leaf:  # A cast of it would have no `.grad`.
                value.rule_out(value.targets)
            targets = value.open_targets()
            # Widened earlier, a half-precision value would change what the model computes in.
            if tensor.dtype in casting.HALVES:
                yield from ((value, target) for target in targets)
            elif targets and trials.is_due((self.place, value), tensor):
                for target in targets:
                    got = trials.result_of(self.call, [tensor], target)
                    expected = _as_float64(wanted()) if value.is_diluted else wanted()
                    if not (got and trials.agree(expected, got, tensor.dtype, target)):
                        yield value, target
                    elif not tensor.is_floating_point() and all(each.dtype is tensor.dtype for each in got):
                        self._ends.append((value, target))

    def finish(self, result: Any) -> None:
        is_in_place = trials.is_in_place(self.call)
        made = operands.first_of(self.call) if is_in_place else result
        outputs = list(tensors_in(tuple(made) if isinstance(made, tuple) else made))
        if self.cures is not None:
            self._judge_repair(outputs, self.cures)
        elif not outputs:
            self._judge_read()
        else:
            for value, target in self._failures:
                value.rule_out([target])
        if self._is_first and not self.tensors:
            digests.record(self.place, outputs, is_a_source=True)
        for output in filter(flow.is_followed, outputs):
            if is_in_place:
                self._follow_write(output)
            elif not (id(output) in self.values and self.values[id(output)]):  # As from `.to` that had nothing to do.
                self._follow(output, is_the_result=output is result)

    def _judge_repair(self, outputs: list[Tensor], cures: dict[Value, torch.dtype]) -> None:
        for tensor, value in self._followed():
            value.rule_out(value.targets - {cures.get(value)})
            is_stray = any(tensor is each for each in self.strays)
            if is_stray and value.open_targets() and trials.is_due((self.place, value), tensor):
                got = trials.result_of(self.call, self.strays, cures[value])
                wanted = [each.to(tensor.dtype) if each.is_floating_point() else each for each in outputs]
                if not trials.agree(wanted, got, tensor.dtype, cures[value]):
                    value.rule_out(value.targets)

    def _judge_read(self) -> None:
        """The numbers leave torch, so nobody can tell what precision they need."""
        for _, value in self._followed():
            gives_the_same = value.dtype in casting.IDS and self.name in ("item", "tolist", "__int__", "__index__")
            harmless = {torch.int64} if gives_the_same else {torch.float32} if value.is_diluted else set()
            value.rule_out(value.targets - harmless)

    def _parents_of(self, output: Tensor) -> list[Value | None]:
        """A scalar that no edit reaches does not decide the dtype of a larger result."""
        if output.dtype in casting.HALVES:
            return []
        alike = [(tensor, self.values[id(tensor)]) for tensor in self.tensors if tensor.dtype is output.dtype]
        is_cast_away = self.cures or {}
        return [
            value
            for tensor, value in alike
            if (value or tensor.dim() or not output.dim()) and (self.strays or value not in is_cast_away)
        ]

    def _follow(self, output: Tensor, is_the_result: bool) -> None:
        def make_offers() -> Iterable[Offer]:
            if not is_the_result or self.place.library:
                return ()
            scope = Scope(places.here(self.name)[1])
            is_written = offers.is_the_expression_of(scope, self.name)
            is_of_integers = bool(self.tensors) and not any(each.is_floating_point() for each in self.tensors)
            return list(offers.for_a_result(scope, self.name, output.dtype, is_of_integers)) if is_written else ()

        value = flow.made(self.place, "", output.dtype, self._parents_of(output), make_offers)
        for parent, target in self._ends:
            records.write("end", value=value.name, parent=parent.name, dtype=target)
        if output._base is not None or id(output) in self.values or self.name in _SHARE_MEMORY:
            aliases.remember(output, value)
        value.is_diluted |= output.dtype is torch.float64 and (bool(self.strays) or self._mixes_in_a_model(output))
        flow.tag(output, value)

    def _mixes_in_a_model(self, output: Tensor) -> bool:
        """As a training loss does. Without a gradient it may be a metric, which is meant to be float64."""
        dtypes = {each.dtype for each in self.tensors if each.is_floating_point()}
        return output.requires_grad and torch.float64 in dtypes and len(dtypes) > 1

    def _follow_write(self, output: Tensor) -> None:
        earlier, base = self.values[id(output)], base_of(output)
        if earlier and earlier.is_an_alias:
            earlier.rule_out(earlier.targets)
        parents = [*self._parents_of(output), *([] if base is output else [flow.of(base)])]
        value = flow.made(self.place, "", output.dtype, parents, list)
        for tensor in filter(flow.is_followed, (output, base)):
            flow.tag(tensor, value)


def _as_float64(results: list[Tensor]) -> list[Tensor]:
    """So they may be rounded. A loss that gives float32 for a float64 input would otherwise have to keep its bits."""
    return [each.double() if each.is_floating_point() else each for each in results]


def read_dtype(tensor: Tensor) -> None:
    """A cast to it follows an edit. Anything else that the user's code does with it may depend on what it is."""
    if value := flow.of(tensor):
        place, user = places.here("dtype")
        if not place.library and (place, value) not in _dtype_reads:
            _dtype_reads.add((place, value))
            if not _is_only_passed_on(user):
                value.rule_out(value.targets)


def _is_only_passed_on(user: FrameType) -> bool:
    parent = getattr(Scope(user).node, "parent", None)
    is_cast_to = getattr(getattr(parent, "func", None), "attr", "") in ("to", "type", "finfo")
    return is_cast_to or isinstance(parent, (ast.keyword, ast.Assign))
