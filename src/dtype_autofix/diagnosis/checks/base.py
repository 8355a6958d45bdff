"""What a check is."""

from __future__ import annotations

from collections.abc import Iterable
from typing import ClassVar

import torch
from torch import Tensor

from dtype_autofix.core.events import dtype_name
from dtype_autofix.diagnosis import mode
from dtype_autofix.diagnosis.notes import Notes
from dtype_autofix.diagnosis.operators import Operator, OperatorCall
from dtype_autofix.diagnosis.reads import Reader
from dtype_autofix.diagnosis.state import SharedState
from dtype_autofix.recording.findings import Symptom
from dtype_autofix.recording.records import Location


class Result:
    """One tensor that an operator has made or written."""

    __slots__ = ("notes", "position", "tensor")

    def __init__(self, tensor: Tensor, notes: Notes, position: int) -> None:
        """`position` is among the operator's results."""
        self.tensor, self.notes, self.position = tensor, notes, position


class Check:
    applies_in_backward: ClassVar[bool] = False
    follows_tags: ClassVar[bool] = False
    """Whether it also has to see each operator that has an input with a tag."""

    def __init__(self, state: SharedState) -> None:
        self.state = state

    def applies_to(self, operator: Operator, dtype: torch.dtype) -> bool:
        """Whether the check has to see this operator's results of this dtype. It is asked once for each pair."""
        return False

    def before_op(self, call: OperatorCall) -> None:
        """Keep what the check will need of the tensor that an in-place operator is about to overwrite."""

    def after_op(self, call: OperatorCall, result: Result) -> Reader | None:
        """Check a result. A check that has to read numbers is a generator, as reads.py shows."""
        return None

    def undecided(self) -> Iterable[tuple[Symptom, float]]:
        """What has to be reported if the run ends now, each with the time of its cause."""
        return ()

    def facts_of(self, call: OperatorCall, result: Result) -> tuple[Location, str, str]:
        """The location, operator and dtype with which every symptom begins."""
        is_under_autocast = mode.is_under_autocast() if call.is_under_autocast is None else call.is_under_autocast
        location = self.state.location_of(call)._replace(is_under_autocast=is_under_autocast)
        return location, call.operator.name, dtype_name(result.tensor.dtype)
