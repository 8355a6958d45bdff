"""The records that a process under `fix` writes. They need no torch, so their dtypes are names."""

from __future__ import annotations

from typing import NamedTuple

from dtype_autofix.core.callsites import CallSite
from dtype_autofix.core.events import Fault
from dtype_autofix.edits.edit import Edit
from dtype_autofix.recording.records import Location


class CallId(NamedTuple):
    """One call of torch in the source. It names no column, so an edit of its line leaves it as it was."""

    location: Location
    function: str
    number: int
    """Which of the line's calls of that function it is."""

    @property
    def site(self) -> CallSite:
        return self.location.site


class ValueId(NamedTuple):
    """A value stands for all the tensors of one dtype that one call makes or is given, in every step."""

    call: CallId
    role: str
    """Empty for the result of a function. A layer's call has a value for each argument, and one for its result."""
    dtype: str


class FaultId(NamedTuple):
    call: CallId
    patch: str
    change: tuple[str, ...] = ()
    """The repair's subject and its two dtypes. It only tells one call's repairs apart."""


class Parent(NamedTuple):
    """A value has its dtype from this operand. None stands for one that no edit can reach."""

    value: ValueId
    parent: ValueId | None


class CandidateEdit(NamedTuple):
    """An edit that would give a value another dtype."""

    value: ValueId
    dtype: str
    edit: Edit
    model: str = ""
    """The class of the model that the edit reads the dtype from, which has to be the one that has the fault."""
    is_in_a_helper: bool = False
    """Whether it is in a function that gives back its argument's dtype, and so may have other callers."""


class DtypeRuledOut(NamedTuple):
    """Some use of a value would give another result if the value had this dtype."""

    value: ValueId
    dtype: str


class CastEnds(NamedTuple):
    """A cast of the parent to this dtype would not reach the value, as `.bool()` does not reach the sum of a mask."""

    value: ValueId
    parent: ValueId
    dtype: str


class FaultAnnounced(NamedTuple):
    """A repair counts only once it is announced. That of a loss may wait for a backward which never comes."""

    fault: FaultId
    notice: Fault


class WarningAnnounced(NamedTuple):
    notice: Fault


class EditsAtTheCall(NamedTuple):
    """The edits that do a repair at the refused call, or at the user's call into the library that made it."""

    fault: FaultId
    edits: tuple[Edit, ...]
    is_relative: bool = False
    """Whether they read each float dtype from a tensor."""
    is_before_a_library: bool = False
    """Whether they cast earlier than the repair did."""


class RunningModels(NamedTuple):
    fault: FaultId
    classes: tuple[str, ...]


class OddOperands(NamedTuple):
    """The operands that would have to change for a repair not to be needed."""

    fault: FaultId
    values: tuple[ValueId | None, ...] = (None,)
    positions: tuple[int, ...] = ()
    """Among the tensors of the call."""
    wanted_dtype: str | None = None
    """None unless a plain cast is all that they need."""
    are_too_wide: bool = False
    """Whether the repair has left them as they were, and widened the model's tensors to their dtype."""


class CallReached(NamedTuple):
    """The first time that a process makes a call."""

    call: CallId
    involves_half: bool


class TensorSample(NamedTuple):
    """Some values of a tensor at the first time that a process makes a call."""

    call: CallId
    rank: int
    position: int
    columns: tuple[tuple[float, ...], ...]
    """For a table of a few features, the values of each. Any other tensor counts as one column."""
    is_data: bool = False
    """Whether the call has made it from no tensor. No edit can change that, so it shows if two runs are comparable."""


class Seed(NamedTuple):
    rank: int
    seed: int


class UncaughtError(NamedTuple):
    summary: str
    """Its class and the first line of its message."""
    sites: tuple[CallSite, ...]
    time: float
    is_of_a_thread: bool = False
