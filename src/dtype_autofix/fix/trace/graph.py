"""The graph of values, which shows where each odd dtype came from. It does not grow with the program's steps."""

from __future__ import annotations

import contextlib
import itertools
import os
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from dtype_autofix.context import tracers
from dtype_autofix.core.callsites import CallSite
from dtype_autofix.core.events import dtype_name
from dtype_autofix.core.tensors import base_of, in_pieces, tensors_in
from dtype_autofix.fix.records import CallId, CandidateEdit, DtypeRuledOut, LinesRan, Parent, UnrepairedCall, ValueId
from dtype_autofix.fix.trace.candidates import PossibleCast
from dtype_autofix.recording.locations import Locator, absolute
from dtype_autofix.recording.samples import sample_of
from dtype_autofix.recording.sinks import Recorder
from dtype_autofix.source import stack, statements

_LARGEST_TO_SUM_EACH_TIME = 2**20
"""A data set is summed at its 1st, 2nd and 4th use and so on."""


class Value:
    """All the tensors of one dtype that one call makes, or is given."""

    def __init__(self, key: ValueId, dtype: torch.dtype) -> None:
        self.key, self.dtype = key, dtype
        self.possible_dtypes: set[torch.dtype] = set()
        """Those that an edit, here or earlier, could give it."""
        self.ruled_out: set[torch.dtype] = set()
        self.parents: set[Value | None] = set()
        self.casts_that_end: set[tuple[Value, torch.dtype]] = set()
        """Each is a parent, with a dtype that this value would not take from it."""
        self.has_an_edit = False
        self.is_only_promoted = False
        """Whether it is float64 only since such an operand has met a narrower model. It has no precision to lose."""
        self.shares_memory = False
        """Whether its tensors share their memory with another tensor or an array, which a cast would end."""

    def open_dtypes(self) -> set[torch.dtype]:
        return self.possible_dtypes - self.ruled_out


def is_followed(tensor: Any) -> bool:
    """Whether a tensor can belong to a value. A weight cannot, since no edit may change a model's dtype."""
    return type(tensor) is Tensor and tensor.layout is torch.strided and not tensor.is_nested


class ValueGraph:
    def __init__(self, recorder: Recorder) -> None:
        self.recorder, self.locator = recorder, Locator(statements.is_thin)
        self._values: dict[tuple[CallId, str, torch.dtype], Value] = {}
        self._by_tensor, self._shared_memory = WeakIdKeyDictionary(), WeakIdKeyDictionary()
        self._calls: dict[tuple[Any, ...], CallId] = {}
        self._calls_on_a_line: Counter[tuple[Any, ...]] = Counter()

    def running_call(self, function: str) -> tuple[CallId, FrameType]:
        """Identify the call that is being made. The user's frame, which comes with it, must not be kept."""
        user, library = self.locator.callers()
        key = id(user.f_code), user.f_lasti, library and (id(library.f_code), library.f_lasti), function
        if (call := self._calls.get(key)) is None:
            line = self.locator.location_of(user, library), function
            self._calls_on_a_line[line] += 1
            call = self._calls[key] = CallId(*line, self._calls_on_a_line[line])
            users = (
                CallSite(frame.f_code.co_filename, frame.f_lineno) for frame in stack.frames() if stack.is_users(frame)
            )
            self.recorder.write(LinesRan(tuple(map(absolute, users))))
        return call, user

    def note_unrepaired(self, call: CallId, offset: int) -> None:
        self.recorder.write(UnrepairedCall((call.site, offset)))

    def value_for(self, tensor: Tensor) -> Value | None:
        """None for a tensor that no edit can reach."""
        value = self._by_tensor.get(tensor)
        return value if value and value.dtype is tensor.dtype else None

    def assign(self, tensor: Tensor, value: Value | None) -> None:
        if value and value.possible_dtypes:
            self._by_tensor[tensor] = value
        else:
            self._by_tensor.pop(tensor, None)

    def add(
        self,
        call: CallId,
        role: str,
        dtype: torch.dtype,
        parents: Sequence[Value | None],
        find_casts: Callable[[], Iterable[PossibleCast]] = tuple,
    ) -> Value:
        """Return the value for a call, with these parents added. `find_casts` is asked only if the value is new."""
        if not (value := self._values.get((call, role, dtype))):
            value = self._values[call, role, dtype] = Value(ValueId(call, role, dtype_name(dtype)), dtype)
            for cast in find_casts():
                value.possible_dtypes.add(cast.dtype)
                value.has_an_edit = True
                edit = cast.edit._replace(file=os.path.abspath(cast.edit.file))
                self.recorder.write(
                    CandidateEdit(value.key, dtype_name(cast.dtype), edit, cast.model, cast.is_in_a_helper)
                )
        for parent in parents or [None]:
            if parent:
                value.possible_dtypes |= parent.open_dtypes()
                value.is_only_promoted |= parent.is_only_promoted
            if parent not in value.parents:
                value.parents.add(parent)
                self.recorder.write(Parent(value.key, parent.key if parent else None))
        if value.possible_dtypes:
            self.recorder.count(value.key)
        return value

    def rule_out(self, value: Value, dtypes: Iterable[torch.dtype] | None = None) -> None:
        """Record that some use needs the value not to have these dtypes, or by default any but its own.

        The same then holds for its ancestors, whose uses need no more trials.
        """
        waiting = [(value, dtype) for dtype in (value.possible_dtypes if dtypes is None else dtypes)]
        while waiting:
            value, dtype = waiting.pop()
            if dtype not in value.ruled_out:
                value.ruled_out.add(dtype)
                self.recorder.write(DtypeRuledOut(value.key, dtype_name(dtype)))
                waiting += {(each, dtype) for each in value.parents if each} - value.casts_that_end

    def rule_out_all_in(self, arguments: Iterable[Any]) -> None:
        """For the arguments of a call that cannot be followed."""
        for tensor in tensors_in([list(each.values()) if type(each) is dict else each for each in arguments]):
            if value := self.value_for(tensor):
                self.rule_out(value)

    def forget(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            self._by_tensor.pop(tensor, None)
            self._shared_memory.pop(tensor, None)

    def note_shared_memory(self, tensor: Tensor, value: Value, can_be_read: bool) -> None:
        value.shares_memory = True
        if not can_be_read:
            self.rule_out(value)
        elif value.has_an_edit and value.open_dtypes():
            self._shared_memory[tensor] = value, _checksum(tensor), itertools.count(1)

    def check_shared_memory(self, tensor: Tensor) -> None:
        """Rule out a cast of a tensor whose memory has been written through another. A copy would miss that."""
        for each in (tensor, base_of(tensor)) if self._shared_memory else ():
            if (known := self._shared_memory.get(each)) and known[0].open_dtypes():
                value, checksum, use = known[0], known[1], next(known[2])
                is_due = each.numel() <= _LARGEST_TO_SUM_EACH_TIME or use & (use - 1) == 0
                if is_due and not (checksum and _checksum(each) == checksum):
                    self.rule_out(value)


def _checksum(tensor: Tensor) -> str:
    """It is text, in which NaN equals itself, and is empty if the values cannot be read."""
    if not tracers.values_are_hidden(tensor):
        with contextlib.suppress(RuntimeError):  # Under vmap.
            pieces = (each if each.element_size() > 4 else each.float() for (each,) in in_pieces([tensor.detach()]))
            return repr([*(each.nansum().item() for each in pieces), sample_of(tensor.detach(), 32).tolist()])
    return ""
