"""The records that a process under `fix` writes. They need no torch, so their dtypes are names."""

from __future__ import annotations

import enum
from typing import NamedTuple

from dtype_autofix.core.callsites import CallSite
from dtype_autofix.core.events import Fault
from dtype_autofix.edits.edit import Edit
from dtype_autofix.recording.records import Location

GIVE_AN_ARRAY = ("numpy", "__array__")


class CallId(NamedTuple):
    """One call of torch in the source. It names no column, so an edit of its line leaves it as it was."""

    location: Location
    function: str
    number: int
    """Which of the line's calls of that function it is."""

    @property
    def site(self) -> CallSite:
        return self.location.site


Instruction = tuple[CallSite, int]
"""A line of the user's, and an offset in its bytecode."""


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


class Form(enum.IntEnum):
    """How an edit at a call is written, from the shortest to the one that assumes the least."""

    SHORT = 0
    """As in a notice. It needs the line to have no other callers and paths than those that ran."""
    STOCK_LAYER = 1
    """It reads the dtype of the called layer, which has to be of one class for every caller."""
    GUARDED = 2
    """It does nothing wherever the call worked before, unless the function is scripted."""
    SCRIPTABLE = 3


class EditsAtTheCall(NamedTuple):
    """The edits that do a repair at the refused call, or at the user's call into the library that made it."""

    fault: FaultId
    edits: tuple[Edit, ...]
    form: Form
    dtype: str
    """The one that they cast to, or "" where they do more than cast."""
    instruction: Instruction
    narrows: bool = False
    """Whether they narrow the operands that the repair has left as they were, where it widened the others."""
    is_before_a_library: bool = False
    """Whether they cast earlier than the repair did."""
    layer_classes: tuple[str, ...] = ()
    """For `Form.STOCK_LAYER`: those of the called layer, and of the one in it whose weight is read."""


class Obstacle(enum.Enum):
    """Why a fault has no edit."""

    OTHER_CALLERS = enum.auto()
    VARYING_REPAIR = enum.auto()
    LOST_WRITE = enum.auto()


class EditsRuledOut(NamedTuple):
    call: CallId
    obstacle: Obstacle


class WidenedResult(NamedTuple):
    """A repair has widened some operands, so its result is wider than `dtype`, which those had."""

    fault: FaultId
    value: ValueId
    dtype: str


class UnrepairedCall(NamedTuple):
    """An instruction of the user's has called torch or a layer, and needed no repair that time."""

    instruction: Instruction


class LinesRan(NamedTuple):
    """The user's lines on the stack, the first time that a process makes a call."""

    sites: tuple[CallSite, ...]


class RunningModels(NamedTuple):
    fault: FaultId
    classes: tuple[str, ...]


class OddOperands(NamedTuple):
    """The operands that would have to change for a repair not to be needed."""

    fault: FaultId
    values: tuple[ValueId | None, ...] = (None,)
    wanted_dtype: str | None = None
    """None unless a plain cast is all that they need."""
    are_too_wide: bool = False
    """Whether the repair has left them as they were, and widened the model's tensors to their dtype."""


class CallReached(NamedTuple):
    """The first time that a process makes a call."""

    call: CallId
    involves_half: bool


class TensorSample(NamedTuple):
    """Some values of a tensor that leaves torch, or of the result of a call that is repaired or edited."""

    call: CallId
    place: tuple[int, ...]
    """The process's seed and rank, how often it has made the call, and the tensor's position."""
    columns: tuple[tuple[float, ...], ...]
    """For a table of a few features, the values of each. Any other tensor counts as one column."""
    shadow: tuple[tuple[float, ...], ...] = ()
    """With `--precision`, the same of its float32 shadow, if it leaves torch or a model and has one."""


class Lookup(NamedTuple):
    """A name, an attribute or an item in a statement, with what it held."""

    code: str
    kind: str
    """One of "tensor", "parameter", "buffer", "dtype" and "layer"."""
    dtype: str
    """For a layer, that of its first weight."""


class StatementRan(NamedTuple):
    """With `--precision`: what a statement of the user's has worked with."""

    site: CallSite
    lookups: tuple[Lookup, ...]
    is_under_autocast: bool
    models: tuple[tuple[str, int], ...]
    """The variables that hold a layer, each with the number of its weights."""


class CallResult(NamedTuple):
    """With `--precision`: the result of a call on one of the user's lines, as its shadow has it."""

    call: CallId
    dtype: str
    is_too_large: bool
    is_too_small: bool
    """Whether some of its values would round to 0."""


class ModelWeights(NamedTuple):
    """With `--precision`: how many weights a model has that the user has called, and how many are float32."""

    model: str
    total: int
    in_float32: int


class ProcessStarted(NamedTuple):
    pid: int


class ProcessEnded(NamedTuple):
    """It has come to its end, or the program has stopped it, as a pool does with its workers."""

    pid: int


class IndexingIsUnseen(NamedTuple):
    """Before torch 2.4, the tracer is not shown `x[index]`."""


class TracingFailed(NamedTuple):
    """A part of `fix` has raised, so some use of a value may not have been seen."""


class UncaughtError(NamedTuple):
    summary: str
    """Its class and the first line of its message."""
    sites: tuple[CallSite, ...]
    time: float
    may_be_handled: bool = False
    """pytest leaves the error of a test behind as the interpreter does, even one that was expected."""
