"""What `diagnose` says about a finding, an output, or a part of the program that it could not watch."""

from __future__ import annotations

import functools
from typing import NamedTuple

from dtype_autofix.recording import findings
from dtype_autofix.recording.findings import Blame, Evidence, Excuse, Gap, Output, OutputDrift, Symptom, Unwatched
from dtype_autofix.recording.records import Location, Stopped

NO_PROCESS_WAS_WATCHED = (
    "no process imported torch with this package started. If the command uses another Python, install dtype-autofix "
    "there too."
)
SHADOWS_STOPPED = (
    "diagnose --precision has stopped, because its shadows ran out of memory. The program goes on. Try a smaller batch."
)
_GAPS = {
    Gap.OLD_TORCH: "a torch before 2.0",
    Gap.COMPILED_CODE: "code under torch.compile or torch.export",
    Gap.CUDA_GRAPHS: "CUDA graphs",
    Gap.SUBCLASS: "operators on a {}",
    Gap.OTHER_MODE: "operators under {}, a dispatch mode that was already on",
    Gap.EARLIER_THREAD: "the threads that were already running ({})",
    Gap.EARLIER_PROCESS: "the worker processes that were already running",
    Gap.SPAWNED_PROCESS: "the processes that the block has spawned",
    Gap.FAILED_CHECK: "the operators at which one of its checks failed",
    Gap.DEVICE_ERROR: "what came after the device's error",
    Gap.KILLED: "the end of the run, which a signal cut off",
    Gap.SOURCE_OF_A_NAN: "what made the NaN or inf that arrived at {}, such as the data, a constant or a custom kernel",
    Gap.SHADOWS_FAILED: "precision where its shadows failed",
    Gap.SHADOWS_OUT_OF_MEMORY: "precision after its shadows ran out of memory",
    Gap.OPERATOR_WITHOUT_SHADOW: "the precision of {}",
    Gap.WRITE_WITHOUT_OPERATOR: "the precision of what was written without torch's operators",
    Gap.COMPARISON: "the precision of what follows from the comparison at {}, which comes out otherwise in float32",
    Gap.DIFFERENCE_OF_COPIES: "the precision of the difference between equal results of loaded half-precision tensors",
    Gap.COLLECTIVE: "the precision of what collectives return",
}
_OUTPUTS = {
    "loss": "the loss",
    "step": "the gradients",
    "averaging": "a rank's gradients",
    "collective": "what a rank sends",
    "item": "item()",
    "tolist": "tolist()",
    "numpy": "numpy()",
    "print": "the printed tensor",
    "save": "what is saved",
}
_EXCUSES = {
    Excuse.EARLIER_FINDING: "it comes after the {kind} at {site}",
    Excuse.SAME_CAUSE: "it has the cause of the {kind} at {site}",
    Excuse.CHANCE: "no finding, since so few numbers may be near 0 by chance",
    Excuse.GRADIENTS: "no finding, since gradients have a higher threshold",
}
_ORIGINS = {
    "lift_fresh": "was first made {}, from NumPy or from Python's numbers",
    "to_copy": "was first made {}, by a cast",
    "set": "was first made {}, by loading it",
    findings.FROM_A_BUFFER: "was first made {}, from a buffer",
    findings.FROM_A_DATASET: "comes from what the data set returns {}",
    findings.FROM_OUT_OF_SIGHT: "was first seen {}, in an operand that was made where diagnose was not watching",
}
_CASTS = ("to_copy", "copy")
_OPERATIONS = {"add": "addition", "sub": "subtraction", "rsub": "subtraction", "to_copy": "cast", "copy": "cast"}


class Wording(NamedTuple):
    message: str
    """It goes into the audit log, so it holds no value of a tensor."""
    sizes: str = ""


def for_gap(unwatched: Unwatched) -> str:
    """The words that follow "could not watch"."""
    return _GAPS[unwatched.gap].format(unwatched.name)


def for_output(output: Output) -> str:
    return (
        f"the {output.field or 'output'} of {output.model}" if output.through == "model" else _OUTPUTS[output.through]
    )


def for_excuse(row: OutputDrift) -> str:
    found = row.finding
    return (
        _EXCUSES[row.excuse].format(kind=found and found.kind, site=found and found.location.site) if row.excuse else ""
    )


def for_symptom(symptom: Symptom) -> Wording:
    location, (message, sizes) = symptom.location, _word(symptom)
    message = f"in backward, {message}" if location.is_backward else message
    return Wording(f"inside {location.library}, {message}" if location.library else message, sizes)


def _place(location: Location) -> str:
    library, layer = f" ({location.library})" if location.library else "", location.layer and f" in {location.layer}"
    return f"{location.site}{layer}{library}"


def _operator(symptom: Symptom) -> str:
    return "a cast" if symptom.operator in _CASTS else symptom.operator


def _origin(symptom: Symptom, where: str = "here") -> str:
    return (
        f"{symptom.dtype} {_ORIGINS.get(symptom.operator, 'was first made {}, by {}').format(where, symptom.operator)}."
    )


def _roundings(blame: Blame) -> str:
    rounded = f"{blame.rounded_weight} was" if blame.rounded_weight else "The operands were"
    earlier = " and ".join(str(each.line) for each in blame.also_rounded_at)
    return f"{rounded} rounded to {blame.dtype} at {_place(blame.rounded_at)}{earlier and f', and also at {earlier}'}."


def _finite_in_float32(blame: Blame) -> str:
    verdict = f"float32 is finite there, so this is the fault of {blame.dtype}."
    if blame.has_underflowed:
        return f"{verdict} A value underflowed at {_place(blame.location)}."
    if blame.location.line == blame.rounded_at.line:
        return f"{verdict} {_roundings(blame)}"
    return f"{verdict} {_roundings(blame)} The error grew most at {_place(blame.location)}."


@functools.singledispatch
def _word(symptom: Symptom) -> Wording:
    raise NotImplementedError(type(symptom))


@_word.register
def _overflow(found: findings.Overflow) -> Wording:
    overflowed = f"overflowed {found.dtype}, whose limit is {found.limit:g}"
    if found.is_beyond_float32:
        return Wording(f"{_operator(found)} {overflowed}. From these operands, some results are inf in float32 too.")
    if found.largest > found.limit:
        return Wording(f"{_operator(found)} {overflowed}.", f"It reached {found.largest:.6g}.")
    return Wording(
        f"a value inside {_operator(found)} {overflowed}, or was rounded to 0.",
        f"In float32 the result is finite, and reaches {found.largest:.6g}.",
    )


@_word.register
def _unmeasured_overflow(found: findings.UnmeasuredOverflow) -> Wording:
    return Wording(
        f"{found.operator} made inf from finite operands in {found.dtype}, whose limit is {found.limit:g}. It cannot "
        "be run again in float32, so the true size is not known."
    )


@_word.register
def _running_variance_overflow(found: findings.RunningVarianceOverflow) -> Wording:
    return Wording(
        f"the running variance overflowed {found.dtype}, whose limit is {found.limit:g}.",
        f"This batch's variance reaches {found.variance:.6g}.",
    )


@_word.register
def _not_a_number(found: findings.NotANumber) -> Wording:
    may_be = f"Earlier rounding to {found.half_dtype} may be the cause"
    verdict = {
        Evidence.NO_HALF_PRECISION: "No half-precision value has been seen so far, so this is not the dtype's fault.",
        Evidence.NAN_SHADOW: "Its float32 shadow is NaN too, so this is not the dtype's fault.",
        Evidence.NO_SHADOWS: f"{may_be}: run diagnose --precision to find out.",
        Evidence.DOUBTFUL_SHADOW: f"{may_be}. The shadows cannot tell, since they have had to take over values "
        "that were rounded already: run the program in float32 to find out.",
    }.get(found.evidence)
    verdict = _finite_in_float32(found.blame) if found.blame else verdict
    return Wording(f"{found.operator} made NaN from operands that had none. {verdict}")


@_word.register
def _inf_from_rounding(found: findings.InfFromRounding) -> Wording:
    return Wording(f"{found.operator} made inf from finite operands. {_finite_in_float32(found.blame)}")


@_word.register
def _not_a_number_in_update(found: findings.NotANumberInUpdate) -> Wording:
    gradients = "gradients that were inf" if found.has_infinite_gradients else "finite gradients"
    made = f"the update of {found.operator} made NaN in {found.dtype} weights, from {gradients}."
    doubt = f" Rounding to {found.half_dtype} may be the cause: run the program in float32 to find out."
    return Wording(made + doubt if found.half_dtype else made)


@_word.register
def _zero_constant(found: findings.ZeroConstant) -> Wording:
    return Wording(
        f"the constant of {_operator(found)} is 0 in float16, and a NaN or an inf followed from that.",
        f"It is {found.constant:g}.",
    )


@_word.register
def _whole_numbers_rounded(found: findings.WholeNumbersRounded) -> Wording:
    return Wording(
        f"{_operator(found)} rounded whole numbers to {found.dtype}, which holds them exactly only up to "
        f"{found.exact_up_to}.",
        f"{found.distinct_before:,} distinct values up to {found.largest:,.0f} became {found.distinct_after:,}.",
    )


@_word.register
def _updates_lost(found: findings.UpdatesLost) -> Wording:
    return Wording(f"a value in {found.dtype} no longer moves, because what is added to it is rounded away.")


@_word.register
def _optimizer_state_rounded(found: findings.OptimizerStateRounded) -> Wording:
    return Wording(
        f"load_state_dict rounded {found.optimizer}'s float32 state {found.state!r} to {found.dtype}, so small "
        "updates to it are lost from now on."
    )


@_word.register
def _integers_wrapped(found: findings.IntegersWrapped) -> Wording:
    return Wording(
        f"{found.operator} wrapped around in {found.dtype}, which holds {found.lowest} to {found.highest}.",
        f"The true results reach {found.true_result}.",
    )


@_word.register
def _no_gradient(found: findings.NoGradient) -> Wording:
    return Wording(f"weights get no gradient, because autocast kept its casts from the no_grad at {found.cast_at}.")


@_word.register
def _mask_hides_nothing(found: findings.MaskHidesNothing) -> Wording:
    return Wording("an attention mask holds only 0 and 1. It is added to the scores, so it hides nothing.")


@_word.register
def _imaginary_part_dropped(found: findings.ImaginaryPartDropped) -> Wording:
    return Wording(f"a cast to {found.real_dtype} dropped the imaginary part of {found.weight or 'a weight'}.")


@_word.register
def _dtype_origin(found: findings.DtypeOrigin) -> Wording:
    made, needed = (f"at {_place(found.made_at)}", "here") if found.is_too_wide else ("here", f"at {found.needed_at}")
    if found.repair is None:
        return Wording(f"{_origin(found, made)} That {found.dtype} led to the error {needed}.")
    repair = found.repair
    return Wording(f"{_origin(found, made)} {repair.patch} repaired that {found.dtype} as {repair.subject} {needed}.")


@_word.register
def _float64_spread(found: findings.Float64Spread) -> Wording:
    return Wording(
        f"{_origin(found)} Promotion spread it into a large activation of a {found.model_dtype} model at "
        f"{_place(found.reached)}, which costs time and memory.",
        f"That activation has {found.values:,} values.",
    )


@_word.register
def _precision_lost(found: findings.PrecisionLost) -> Wording:
    if found.blame.is_one_operators_doing:
        cause = f"this {_OPERATIONS.get(found.operator, found.operator)} amplifies {found.dtype} rounding"
    else:
        cause = f"{found.dtype} rounding builds up over many operators, most of all here"
    if found.non_finite or found.drift is None:
        sizes = f"{100 * found.non_finite:.3g}% of the result is NaN or inf where float32 is finite."
    else:
        sizes = f"The result is {found.drift:,.{0 if found.drift >= 0.1 else 2}%} from float32."
    reaches = f"the error reaches {for_output(found.output)} at {found.output.site}"
    return Wording(f"{cause}, and {reaches}. {_roundings(found.blame)}", sizes)


def for_a_count(stop: Stopped) -> str:
    """Such as "3 steps"."""
    return f"{stop.steps} {'step' if stop.has_an_optimizer else 'model call'}{'s' * (stop.steps > 1)}"


def for_a_stop(stop: Stopped) -> str:
    remark = "" if stop.has_an_optimizer else " It had made no optimizer, so no training step was watched."
    return f"--steps has ended the program after {for_a_count(stop)}.{remark}"
