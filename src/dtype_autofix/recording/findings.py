"""The records of `diagnose`. They hold facts only, and reports/sentences.py words them."""

from __future__ import annotations

import enum
import re
from collections.abc import Hashable
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from dtype_autofix.core.callsites import CallSite
from dtype_autofix.core.events import Fault
from dtype_autofix.recording.records import Location

_NUMBER_IN_A_PATH = re.compile(r"\.\d+\b")


@dataclass(frozen=True)
class Symptom:
    """Something that went wrong in the numbers. Each subclass adds the facts of one kind."""

    kind: ClassVar[str]
    """The finding's name, which scripts read."""
    location: Location
    operator: str
    dtype: str

    @property
    def key(self) -> Hashable:
        """The same for the symptoms that are reported as one. A model's numbered layers are one piece of code."""
        return self.kind, self.location.site, _NUMBER_IN_A_PATH.sub("", self.location.layer), self.dtype


class Detection(NamedTuple):
    """A symptom, with the time of its cause and the process that has found it."""

    symptom: Symptom
    time: float
    rank: int | None
    printed_to: tuple[int, int] | None = None
    """The device and inode of the stderr to which the process has printed it."""


@dataclass(frozen=True)
class Overflow(Symptom):
    kind = "overflow"
    limit: float
    largest: float
    """Of the results in float32. If that is within the limit, the overflow was inside the operator."""


@dataclass(frozen=True)
class RunningVarianceOverflow(Symptom):
    kind = "overflow"
    limit: float
    variance: float


@dataclass(frozen=True)
class NotANumber(Symptom):
    kind = "nan"
    is_nan_in_float32: bool
    """False where the operator could not be run again in float32."""


@dataclass(frozen=True)
class NotANumberInUpdate(Symptom):
    """The operator is the optimizer's name."""

    kind = "nan"
    has_infinite_gradients: bool


@dataclass(frozen=True)
class ZeroConstant(Symptom):
    kind = "zero_constant"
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
    """The location and the operator are those that made the dtype."""

    kind = "dtype_origin"
    needed_at: CallSite
    """The call that was refused."""
    repair: Fault | None
    """None where the call's error stands."""
    wanted_dtype: str
    """Empty unless a cast to it is all that the call needs."""


@dataclass(frozen=True)
class Float64Spread(Symptom):
    """The location and the operator are those that made the float64."""

    kind = "float64_spread"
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
    drift: float
    is_one_operators_doing: bool
    has_underflowed: bool
    rounded_at: Location
    rounded_by_a_cast: bool
    rounded_weight: str
    """The weight or buffer that a model's cast has rounded, if that is the cause."""
    also_rounded_at: tuple[CallSite, ...]


class OutputDrift(NamedTuple):
    """The RMS of an output's difference from its float32 shadow, over the RMS of that shadow."""

    output: Output
    drift: float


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
    SHADOWS_FAILED = enum.auto()
    SHADOWS_OUT_OF_MEMORY = enum.auto()
    OPERATOR_WITHOUT_SHADOW = enum.auto()
    WRITE_WITHOUT_OPERATOR = enum.auto()
    COLLECTIVE = enum.auto()
    EARLIER_THREAD = enum.auto()
    EARLIER_PROCESS = enum.auto()


class Unwatched(NamedTuple):
    gap: Gap
    name: str = ""
    """That of the class, thread or operator."""
