"""The graph of values, which shows where each odd dtype came from. It does not grow with the program's steps."""

from __future__ import annotations

import contextlib
import os
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from dtype_autofix.core.events import dtype_name
from dtype_autofix.core.tensors import base_of
from dtype_autofix.fix.records import CallId, CandidateEdit, DtypeRuledOut, Parent, ValueId
from dtype_autofix.fix.trace.candidates import PossibleCast
from dtype_autofix.recording.locations import Locator
from dtype_autofix.recording.samples import sample_of
from dtype_autofix.recording.sinks import Recorder
from dtype_autofix.source import statements


class Value:
    """All the tensors of one dtype that one call makes, or is given."""

    def __init__(self, key: ValueId, dtype: torch.dtype) -> None:
        self.key, self.dtype = key, dtype
        self.possible_dtypes: set[torch.dtype] = set()
        """Those that an edit, here or earlier, could give it."""
        self.ruled_out: set[torch.dtype] = set()
        self.parents: set[Value | None] = set()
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
        return call, user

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
        """Record that some use needs the value not to have these dtypes, or by default any but its own."""
        for dtype in set(value.possible_dtypes if dtypes is None else dtypes) - value.ruled_out:
            value.ruled_out.add(dtype)
            self.recorder.write(DtypeRuledOut(value.key, dtype_name(dtype)))

    def note_shared_memory(self, tensor: Tensor, value: Value) -> None:
        value.shares_memory = True
        if value.has_an_edit:
            self._shared_memory[tensor] = value, _sample_as_text(tensor)

    def check_shared_memory(self, tensor: Tensor) -> None:
        """Rule out a cast of a tensor whose memory has been written through another. A copy would miss that."""
        for each in (tensor, base_of(tensor)) if self._shared_memory else ():
            value, sample = self._shared_memory.get(each, (None, ""))
            if value and value.open_dtypes() and _sample_as_text(each) != sample:
                self.rule_out(value)


def _sample_as_text(tensor: Tensor) -> str:
    """As text, NaN equals itself."""
    with contextlib.suppress(RuntimeError):  # Under vmap, or on the meta device.
        return repr(sample_of(tensor.detach()).tolist())
    return ""
