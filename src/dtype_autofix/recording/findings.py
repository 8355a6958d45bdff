"""The records of `diagnose`. They hold facts only, and reports/sentences.py words them."""

from __future__ import annotations

import dataclasses
import enum
import re
from collections.abc import Collection, Hashable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from dtype_autofix.core.callsites import CallSite
from dtype_autofix.core.events import Fault
from dtype_autofix.recording.records import Location

_NUMBER_IN_A_PATH = re.compile(r"(^|\.)\d+\b")


class Harm(enum.IntEnum):
    """What a finding does to a program. A report begins with the worst."""

    NAN_OR_INF = enum.auto()
    WRONG_NUMBERS = enum.auto()
    WARNED_OF_BY_A_PATCH = enum.auto()
    REPAIRED_OR_RAISED = enum.auto()
    TIME_AND_MEMORY = enum.auto()


@dataclass(frozen=True)
class Symptom:
    """Something that went wrong in the numbers. Each subclass adds the facts of one kind."""

    kind: ClassVar[str]
    """The finding's name, which scripts read."""
    harm: ClassVar[Harm] = Harm.WRONG_NUMBERS
    location: Location
    operator: str
    dtype: str

    @property
    def key(self) -> Hashable:
        """The same for the symptoms that are reported as one. A model's numbered layers are one piece of code."""
        return self._key_at(self.location)

    def _key_at(self, place: Location) -> Hashable:
        return self.kind, place.site, place.library, _NUMBER_IN_A_PATH.sub("", place.layer_with_model), self.dtype

    @property
    def caused_by_dtype(self) -> bool | None:
        """None where that is not known."""
        return True


def with_models_named(value: Any, shared_paths: Collection[str]) -> Any:
    """A symptom, or a part of one, with the model's name before each layer's path that two models share."""
    if isinstance(value, Location):
        return value._replace(layer=value.layer_with_model) if value.layer in shared_paths else value
    if isinstance(value, (Symptom, Blame)):
        return dataclasses.replace(
            value, **{name: with_models_named(each, shared_paths) for name, each in vars(value).items()}
        )
    return tuple(with_models_named(each, shared_paths) for each in value) if type(value) is tuple else value


@dataclass(frozen=True)
class Blame:
    """Where, by the shadows, an error has grown the most, and where the operands of that line had been rounded."""

    location: Location
    operator: str
    dtype: str
    is_one_operators_doing: bool
    has_underflowed: bool
    rounded_at: Location
    rounded_by_a_cast: bool
    rounded_weight: str
    """The weight or buffer that a model's cast has rounded, if that is the cause."""
    also_rounded_at: tuple[Location, ...]


class Detection(NamedTuple):
    """A symptom, with the time of its cause and the process that has found it."""

    symptom: Symptom
    time: float
    rank: int | None
    printed_to: tuple[int, int] | None = None
    """The device and inode of the stderr to which the process has printed it."""


@dataclass(frozen=True)
class Overflow(Symptom):
    kind, harm = "overflow", Harm.NAN_OR_INF
    limit: float
    largest: float
    """Of the results in float32. If that is within the limit, the overflow was inside the operator."""
    is_beyond_float32: bool = False
    """Whether some of the results are inf in float32 too."""

    @property
    def caused_by_dtype(self) -> bool | None:
        return None if self.is_beyond_float32 else True


@dataclass(frozen=True)
class UnmeasuredOverflow(Symptom):
    """An inf from finite operands, in an operator that cannot be run again in float32."""

    kind, harm = "overflow", Harm.NAN_OR_INF
    limit: float
    is_torchs_own: bool
    """Another library's operator may mean its inf."""

    @property
    def caused_by_dtype(self) -> bool | None:
        return self.is_torchs_own or None


@dataclass(frozen=True)
class RunningVarianceOverflow(Symptom):
    kind, harm = "overflow", Harm.NAN_OR_INF
    limit: float
    variance: float


class Evidence(enum.Enum):
    """What is known of whether a run in float32 would make a NaN too."""

    NO_HALF_PRECISION = enum.auto()
    NO_SHADOWS = enum.auto()
    FINITE_SHADOW = enum.auto()
    NAN_SHADOW = enum.auto()
    DOUBTFUL_SHADOW = enum.auto()
    """It is NaN too, or missing, but it has had to take over values that the program had rounded."""

    @property
    def verdict(self) -> bool | None:
        if self in (Evidence.NO_SHADOWS, Evidence.DOUBTFUL_SHADOW):
            return None
        return self is Evidence.FINITE_SHADOW


@dataclass(frozen=True)
class NotANumber(Symptom):
    kind, harm = "nan", Harm.NAN_OR_INF
    evidence: Evidence
    half_dtype: str
    """The one that may have taken part."""
    blame: Blame | None = None

    @property
    def caused_by_dtype(self) -> bool | None:
        return self.evidence.verdict


@dataclass(frozen=True)
class InfFromRounding(Symptom):
    """An inf that is no overflow and whose shadow is finite, such as the log of a value that was rounded to 0."""

    kind, harm = "precision_lost", Harm.NAN_OR_INF
    blame: Blame


@dataclass(frozen=True)
class NotANumberInUpdate(Symptom):
    """The operator is the optimizer's name."""

    kind, harm = "nan", Harm.NAN_OR_INF
    has_infinite_gradients: bool
    half_dtype: str
    """Empty if the program has used none."""

    @property
    def caused_by_dtype(self) -> bool | None:
        return None if self.half_dtype else False


@dataclass(frozen=True)
class ZeroConstant(Symptom):
    kind, harm = "zero_constant", Harm.NAN_OR_INF
    constant: float


@dataclass(frozen=True)
class WholeNumbersRounded(Symptom):
    kind = "whole_numbers_rounded"
    exact_up_to: int
    largest: float
    distinct_before: int
    distinct_after: int


@dataclass(frozen=True)
class UpdatesLost(Symptom):
    kind = "updates_lost"


@dataclass(frozen=True)
class OptimizerStateRounded(Symptom):
    kind = "updates_lost"
    optimizer: str
    state: str


@dataclass(frozen=True)
class IntegersWrapped(Symptom):
    kind = "integers_wrapped"
    lowest: int
    highest: int
    true_result: int


@dataclass(frozen=True)
class NoGradient(Symptom):
    kind = "no_gradient"
    cast_at: CallSite
    """The forward under no_grad, whose casts autocast has kept."""


@dataclass(frozen=True)
class MaskHidesNothing(Symptom):
    kind = "mask_hides_nothing"


@dataclass(frozen=True)
class ImaginaryPartDropped(Symptom):
    kind = "imaginary_part_dropped"
    real_dtype: str
    weight: str
    """Its class and attribute, if a layer holds it."""


FROM_A_DATASET, FROM_A_BUFFER, FROM_OUT_OF_SIGHT = "dataset", "frombuffer", "unknown"
"""What stands for the operator of a dtype's origin, where no operator was seen to make it."""


@dataclass(frozen=True)
class DtypeOrigin(Symptom):
    """The operator is the one that made the dtype. The location is where it has to be corrected."""

    kind, harm = "dtype_origin", Harm.REPAIRED_OR_RAISED
    made_at: Location
    needed_at: CallSite
    """The call that was refused."""
    is_too_wide: bool
    """Then the location is that call, since an earlier cast would round all that is computed in between."""
    repair: Fault | None
    """None where the call's error stands."""
    wanted_dtype: str
    """Empty unless a cast to it is all that the call needs."""

    @property
    def key(self) -> Hashable:
        """One origin is one finding, however many calls it reaches."""
        return self._key_at(self.made_at)


@dataclass(frozen=True)
class Float64Spread(Symptom):
    """The location and the operator are those that made the float64."""

    kind, harm = "float64_spread", Harm.TIME_AND_MEMORY
    model_dtype: str
    reached: Location
    values: int


class Output(NamedTuple):
    """A place where numbers leave torch, or leave a model."""

    through: str
    """One of "model", "loss", "step", "item", "tolist", "numpy", "print", "save", "collective" and "averaging"."""
    site: CallSite
    model: str = ""
    field: str = ""


@dataclass(frozen=True)
class PrecisionLost(Symptom):
    """The location and the operator are those where the error grew the most."""

    kind = "precision_lost"
    output: Output
    drift: float | None
    non_finite: float
    blame: Blame


class Excuse(enum.Enum):
    """Why an output that has drifted far has no `precision_lost` of its own."""

    EARLIER_FINDING = enum.auto()
    SAME_CAUSE = enum.auto()
    CHANCE = enum.auto()
    GRADIENTS = enum.auto()


class OutputDrift(NamedTuple):
    output: Output
    drift: float | None
    """The RMS of the finite values' difference from their float32 shadows, over the RMS of those. None without any."""
    non_finite: float = 0.0
    """The share of the values that are NaN or inf where the shadow is finite."""
    excuse: Excuse | None = None
    finding: Symptom | None = None
    """The one that the excuse refers to."""

    @property
    def severity(self) -> tuple[float, float]:
        return self.non_finite, self.drift or 0.0


class LayerOutputs(NamedTuple):
    """The worst that a layer has returned so far in one process."""

    name: str
    name_with_model: str
    dtype: str
    """That of the first tensor, or of the first float if there is one. Empty if it returns no tensor."""
    first_time: float
    largest: float = -1.0
    """The magnitude of the finite values, without masks, or the shadow's. It is -1 if there is none, as `drift` is."""
    is_finite: bool = True
    drift: float = -1.0


class RepairSite(NamedTuple):
    """The key under which repairs are counted."""

    patch: str
    site: CallSite


class PatchWarning(NamedTuple):
    fault: Fault
    time: float


class Gap(enum.Enum):
    """The reasons for which a part of a program is not watched, in the order in which the report gives them."""

    OLD_TORCH = enum.auto()
    COMPILED_CODE = enum.auto()
    CUDA_GRAPHS = enum.auto()
    SUBCLASS = enum.auto()
    OTHER_MODE = enum.auto()
    SPAWNED_PROCESS = enum.auto()
    FAILED_CHECK = enum.auto()
    DEVICE_ERROR = enum.auto()
    KILLED = enum.auto()
    SOURCE_OF_A_NAN = enum.auto()
    SHADOWS_FAILED = enum.auto()
    SHADOWS_OUT_OF_MEMORY = enum.auto()
    OPERATOR_WITHOUT_SHADOW = enum.auto()
    WRITE_WITHOUT_OPERATOR = enum.auto()
    COMPARISON = enum.auto()
    DIFFERENCE_OF_COPIES = enum.auto()
    COLLECTIVE = enum.auto()
    EARLIER_THREAD = enum.auto()
    EARLIER_PROCESS = enum.auto()


class Unwatched(NamedTuple):
    gap: Gap
    name: str = ""
    """That of the class, thread or operator."""
