"""Remembers where each tensor's dtype was first made, and reports that for an operand that turns out to be wrong."""

from __future__ import annotations

import re
import traceback
from typing import Any

import torch
from torch import Tensor

from dtype_autofix.core import events
from dtype_autofix.core.callsites import CallSite, site_at
from dtype_autofix.diagnosis import mode
from dtype_autofix.diagnosis.checks.base import Check, Result
from dtype_autofix.diagnosis.checks.batch_origins import BatchOrigins
from dtype_autofix.diagnosis.notes import Origin
from dtype_autofix.diagnosis.operators import Operator, OperatorCall
from dtype_autofix.diagnosis.state import SharedState
from dtype_autofix.intercept import faults
from dtype_autofix.intercept.calls import AFTER, Call
from dtype_autofix.numerics import casting
from dtype_autofix.recording.findings import FROM_A_BUFFER, FROM_OUT_OF_SIGHT, DtypeOrigin
from dtype_autofix.recording.locations import absolute
from dtype_autofix.recording.records import Location
from dtype_autofix.source import stack

_FROM_OUTSIDE_TORCH = ("lift_fresh", "set")
_NAMES_IN_ERRORS = {
    torch.float64: "double|float64",
    torch.float32: "(?<!b)float(?!16|64)",
    torch.float16: "half|(?<!b)float16",
    torch.bfloat16: "bfloat16",
}


class DtypeOriginCheck(Check):
    applies_in_backward = True

    def __init__(self, state: SharedState) -> None:
        super().__init__(state)
        self._last_refusal: tuple[str, list[Origin]] = ("", [])
        BatchOrigins(state)
        state.session.subscribe(faults.operand_subscribers, self._report_for_repair)
        # No mode sees this constructor.
        state.session.add_to_builtins(
            torch, {"frombuffer": "buffer"}, AFTER, self._note_a_buffer, lambda *_, **__: mode.is_on()
        )

    def applies_to(self, operator: Operator, dtype: torch.dtype) -> bool:
        return not operator.is_in_place or operator.name == "set"

    def after_op(self, call: OperatorCall, result: Result) -> None:
        """A result takes the origin of an operand of its own dtype. An activation counts for more than a weight."""
        dtype, inherited, made_by = result.tensor.dtype, None, call.operator.name
        if made_by not in _FROM_OUTSIDE_TORCH:
            for tensor, notes in zip(call.inputs, call.notes):
                if tensor.dtype is not dtype:
                    continue
                if (origin := notes.origin) is None or origin.dtype is not dtype:
                    made_by = FROM_OUT_OF_SIGHT
                    continue
                inherited = origin
                if tensor.dim() and type(tensor) is not torch.nn.Parameter:
                    break
        result.notes.origin = inherited or self._new_origin(call, dtype, made_by)

    def _new_origin(self, call: OperatorCall, dtype: torch.dtype, made_by: str) -> Origin:
        location, source = self.state.location_of(call), call.notes[0].origin if made_by == "to_copy" else None
        if source is None:
            return Origin(dtype, location, made_by)
        # A library that computes in float32 and casts back has not made a dtype.
        if source.earlier and source.earlier.dtype is dtype and source.location.library and location.library:
            return source.earlier
        return Origin(dtype, location, made_by, Origin(*source[:3]) if source.earlier else source)

    def _note_a_buffer(self, call: Call) -> None:
        with torch._C.DisableTorchFunction():
            if notes := self.state.notes.notes_for(call.result):
                notes.origin = Origin(call.result.dtype, self.state.locator.here(), FROM_A_BUFFER)

    def remember_refusal(self, error: Exception, call: OperatorCall) -> None:
        """An error's frames do not always lead to its operands. Only their origins are kept, so they can be freed."""
        self._last_refusal = str(error), self._origins_of_activations(call.inputs)

    def for_an_error(self, error: BaseException, operands: dict[str, Any]) -> list[DtypeOrigin]:
        message, refused = self._last_refusal
        origins = self._origins_of_activations(list(operands.values())) or (refused if message == str(error) else [])
        named = [each for each in origins if re.search(_NAMES_IN_ERRORS.get(each.dtype, "."), str(error), re.I)]
        *_, (frame, _) = traceback.walk_tb(error.__traceback__)
        site = _users_site_in(error) or stack.users_site(frame)
        others = [dtype for dtype, name in _NAMES_IN_ERRORS.items() if re.search(name, str(error), re.I)]
        return [
            _symptom(each, Location(absolute(site)), others, None, "")
            for each in {each.dtype: each for each in named or origins}.values()
        ]

    def _report_for_repair(self, fault: events.Fault, operand: Tensor) -> None:
        repair = fault.event
        assert isinstance(repair, events.Repair)
        if origin := self.state.origin_of(operand):
            is_a_cast = origin.dtype is repair.found and isinstance(repair.used, torch.dtype)
            wanted = events.dtype_name(repair.used) if is_a_cast else ""
            call = self.state.locator.here()._replace(site=absolute(fault.site))
            self.state.report(_symptom(origin, call, [repair.used] * is_a_cast, fault.as_plain_data(), wanted))

    def _origins_of_activations(self, tensors: list[Tensor]) -> list[Origin]:
        activations = (each for each in tensors if not isinstance(each, torch.nn.Parameter))
        return list(filter(None, map(self.state.origin_of, activations)))


def _symptom(
    origin: Origin, call: Location, others: list[Any], repair: events.Fault | None, wanted: str
) -> DtypeOrigin:
    """`others` are the dtypes that the call may need."""
    is_too_wide = any(_would_round(origin.dtype, each) for each in others)
    facts = call if is_too_wide else origin.location, origin.operator, events.dtype_name(origin.dtype)
    return DtypeOrigin(*facts, origin.location, call.site, is_too_wide, repair, wanted)


def _would_round(dtype: torch.dtype, other: torch.dtype) -> bool:
    if dtype in casting.FLOATS and other in casting.FLOATS:
        return casting.loses_precision(dtype, other)
    return dtype in (torch.int32, torch.int64) and other in casting.HALVES


def _users_site_in(error: BaseException) -> CallSite | None:
    """The innermost line of the user's that an error has passed. A frame that is still running has moved on since."""
    lines = [(frame, line) for frame, line in traceback.walk_tb(error.__traceback__) if stack.is_users(frame)]
    return site_at(lines[-1][0].f_code.co_filename, lines[-1][1]) if lines else None
