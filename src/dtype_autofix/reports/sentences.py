"""Every sentence that `diagnose` says about a finding, an output, or a part of the program that it could not watch."""

from __future__ import annotations

import functools
from typing import NamedTuple

from dtype_autofix.recording import findings
from dtype_autofix.recording.findings import Gap, Output, Symptom, Unwatched
from dtype_autofix.recording.records import Location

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
    Gap.SHADOWS_FAILED: "precision where its shadows failed",
    Gap.SHADOWS_OUT_OF_MEMORY: "precision after its shadows ran out of memory",
    Gap.OPERATOR_WITHOUT_SHADOW: "the precision of {}",
    Gap.WRITE_WITHOUT_OPERATOR: "the precision of what was written without torch's operators",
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
_ORIGINS = {
    "lift_fresh": "was first made here, from NumPy or from Python's numbers",
    "to_copy": "was first made here, by a cast",
    "set": "was first made here, by loading it",
    findings.FROM_A_BUFFER: "was first made here, from a buffer",
    findings.FROM_A_DATASET: "comes from what the data set returns here",
    findings.FROM_OUT_OF_SIGHT: "was first seen here, in an operand that was made where diagnose was not watching",
}
_CASTS = ("to_copy", "copy")
_OPERATIONS = {"add": "addition", "sub": "subtraction", "rsub": "subtraction", "to_copy": "cast", "copy": "cast"}
_IN_FLOAT32 = "compute this in float32: call .float() on its operands, outside autocast."


class Wording(NamedTuple):
    message: str
    """It goes into the audit log, so it holds no value of a tensor."""
    fix_by_hand: str
    sizes: str = ""


def for_gap(unwatched: Unwatched) -> str:
    """The words that follow "could not watch"."""
    return _GAPS[unwatched.gap].format(unwatched.name)


def for_output(output: Output) -> str:
    return (
        f"the {output.field or 'output'} of {output.model}" if output.through == "model" else _OUTPUTS[output.through]
    )


def for_symptom(symptom: Symptom) -> Wording:
    wording = _word(symptom)
    return wording._replace(message=f"in backward, {wording.message}") if symptom.location.is_backward else wording


def _place(location: Location) -> str:
    return f"{location.site} in {location.layer}" if location.layer else str(location.site)


def _operator(symptom: Symptom) -> str:
    return "a cast" if symptom.operator in _CASTS else symptom.operator


def _origin(symptom: Symptom) -> str:
    return f"{symptom.dtype} {_ORIGINS.get(symptom.operator, f'was first made here, by {symptom.operator}')}."


def _widen(dtype: str) -> str:
    return f"use bfloat16, or {_IN_FLOAT32}" if dtype == "float16" else _IN_FLOAT32


@functools.singledispatch
def _word(symptom: Symptom) -> Wording:
    raise NotImplementedError(type(symptom))


@_word.register
def _overflow(found: findings.Overflow) -> Wording:
    overflowed = f"overflowed {found.dtype}, whose limit is {found.limit:g}"
    if found.largest > found.limit:
        return Wording(f"{_operator(found)} {overflowed}.", _widen(found.dtype), f"It reached {found.largest:.6g}.")
    return Wording(
        f"a value inside {_operator(found)} {overflowed}, or was rounded to 0.",
        _widen(found.dtype),
        f"In float32 the result is finite, and reaches {found.largest:.6g}.",
    )


@_word.register
def _running_variance_overflow(found: findings.RunningVarianceOverflow) -> Wording:
    return Wording(
        f"the running variance overflowed {found.dtype}, whose limit is {found.limit:g}.",
        "keep this layer in float32, and use autocast in place of .half().",
        f"This batch's variance reaches {found.variance:.6g}.",
    )


@_word.register
def _not_a_number(found: findings.NotANumber) -> Wording:
    if not found.is_nan_in_float32:
        return Wording(f"{found.operator} made NaN, and could not be redone in float32.", _widen(found.dtype))
    made = f"{found.operator} made NaN from operands that had none."
    look = "look for 0 / 0, 0 * inf, the root or log of a negative number, or a row that is all masked."
    if found.dtype in ("float16", "bfloat16"):
        look += " If the program is finite in float32, an earlier step has rounded an operand to 0 or 1."
    where = "even in float64" if found.dtype == "float64" else "in float32 too"
    return Wording(f"{made} It is NaN {where}, so this is not the dtype's fault.", look)


@_word.register
def _not_a_number_in_update(found: findings.NotANumberInUpdate) -> Wording:
    made = f"the update of {found.operator} made NaN in {found.dtype} weights"
    if found.has_infinite_gradients:
        return Wording(
            f"{made}, from gradients that were inf.", "look for the root or log of 0, or a loss that diverges."
        )
    epsilon = "check that the optimizer's eps is above 0."
    fix = (
        f"keep the weights in float32 and compute under autocast. Also {epsilon}"
        if found.dtype == "bfloat16"
        else epsilon
    )
    return Wording(f"{made}, from finite gradients.", fix)


@_word.register
def _zero_constant(found: findings.ZeroConstant) -> Wording:
    return Wording(
        f"the constant of {_operator(found)} is 0 in float16, and a NaN or an inf followed from that.",
        "compute this in float32, or use an epsilon that float16 holds, such as 1e-4.",
        f"It is {found.constant:g}.",
    )


@_word.register
def _whole_numbers_rounded(found: findings.WholeNumbersRounded) -> Wording:
    wider = "float64" if found.dtype == "float32" else "float32"
    return Wording(
        f"{_operator(found)} rounded whole numbers to {found.dtype}, which holds them exactly only up to "
        f"{found.exact_up_to}.",
        f"keep positions and ids in int64 or {wider}, and cast only what is computed from them.",
        f"{found.distinct_before:,} distinct values up to {found.largest:,.0f} became {found.distinct_after:,}.",
    )


@_word.register
def _updates_lost(found: findings.UpdatesLost) -> Wording:
    return Wording(
        f"a value in {found.dtype} no longer moves, because what is added to it is rounded away.",
        "keep the average or the total in float32, and add value.float() to it.",
    )


@_word.register
def _optimizer_state_rounded(found: findings.OptimizerStateRounded) -> Wording:
    return Wording(
        f"load_state_dict rounded {found.optimizer}'s float32 state {found.state!r} to {found.dtype}, so small "
        "updates to it are lost from now on.",
        "after load_state_dict, put the checkpoint's float32 tensors back into optimizer.state.",
    )


@_word.register
def _integers_wrapped(found: findings.IntegersWrapped) -> Wording:
    return Wording(
        f"{found.operator} wrapped around in {found.dtype}, which holds {found.lowest} to {found.highest}.",
        "widen an operand first, as in a.float() - b or a.int() + b.",
        f"The true results reach {found.true_result}.",
    )


@_word.register
def _no_gradient(found: findings.NoGradient) -> Wording:
    return Wording(
        f"weights get no gradient, because autocast kept its casts from the no_grad at {found.cast_at}.",
        "call torch.clear_autocast_cache() after the no_grad forward, or give each forward its own autocast block.",
    )


@_word.register
def _mask_hides_nothing(found: findings.MaskHidesNothing) -> Wording:
    return Wording(
        "an attention mask holds only 0 and 1. It is added to the scores, so it hides nothing.",
        "give an additive mask: 0 where a token may be seen, and torch.finfo(dtype).min where it is hidden. A bool "
        "mask also does for scaled_dot_product_attention (True is seen) and nn.MultiheadAttention (True is hidden), "
        "but not for eager attention.",
    )


@_word.register
def _imaginary_part_dropped(found: findings.ImaginaryPartDropped) -> Wording:
    message = f"a cast to {found.real_dtype} dropped the imaginary part of {found.weight or 'a weight'}."
    if found.operator == "copy":
        return Wording(message, "make the weight complex before this line copies into it, with dtype=torch.complex64.")
    return Wording(
        message,
        "keep complex weights out of the cast: give .to() only the device, or store the weight as "
        "torch.view_as_real(weight), and use torch.view_as_complex(weight.float()) in forward.",
    )


@_word.register
def _dtype_origin(found: findings.DtypeOrigin) -> Wording:
    if found.repair is None:
        return Wording(
            f"{_origin(found)} It led to the error at {found.needed_at}.",
            "if that is not the dtype that you meant, give the right one here with dtype= or .to().",
        )
    return Wording(
        f"{_origin(found)} {found.repair.patch} repaired it as {found.repair.subject} at {found.needed_at}.",
        f"make it {found.wanted_dtype} here." if found.wanted_dtype else found.repair.by_hand,
    )


@_word.register
def _float64_spread(found: findings.Float64Spread) -> Wording:
    return Wording(
        f"{_origin(found)} Promotion spread it into a large activation of a {found.model_dtype} model at "
        f"{_place(found.reached)}, which costs time and memory.",
        f"cast it here with .to(torch.{found.model_dtype}).",
        f"That activation has {found.values:,} values.",
    )


@_word.register
def _precision_lost(found: findings.PrecisionLost) -> Wording:
    if found.is_one_operators_doing:
        cause = f"this {_OPERATIONS.get(found.operator, found.operator)} amplifies {found.dtype} rounding"
    else:
        cause = f"{found.dtype} rounding builds up over many operators, most of all here"
    rounded = f"{found.rounded_weight} was" if found.rounded_weight else "The operands were"
    places = " and ".join([_place(found.rounded_at), *map(str, found.also_rounded_at)])
    return Wording(
        f"{cause}, and the error reaches {for_output(found.output)} at {found.output.site}. "
        f"{rounded} rounded to {found.dtype} at {places}.",
        _fix_for_gradients(found) if found.location.is_backward else _fix_for_values(found),
        f"The result is {found.drift:,.0%} from float32.",
    )


def _fix_for_values(found: findings.PrecisionLost) -> str:
    site, layer = found.rounded_at.site, found.rounded_at.layer
    if found.rounded_weight:
        return f"keep {found.rounded_weight} in float32: save it before the cast at {site}, and put it back after."
    if not found.is_one_operators_doing:
        return "keep a running value in float32. For a layer, run it and its neighbours in float32."
    if found.has_underflowed:
        return "this result is too small for float16. Compute it in float32, outside any autocast, and keep it there."
    if found.rounded_by_a_cast and not (found.also_rounded_at or layer):
        return f"stay in float32: leave out the cast at {site} and any autocast, and cast only this line's result."
    widen = (
        "compute this line, and the lines that rounded, in float32 and outside any autocast. Upcast their inputs with "
        ".float() or dtype=torch.float32, and cast only the last result back."
    )
    if layer and layer != found.location.layer:
        return (
            f"{widen} Do so for {layer} too, and for its weights. If the finding then names an earlier layer, the "
            "result is too small for the model's own rounding, and the whole model needs float32."
        )
    return widen


def _fix_for_gradients(found: findings.PrecisionLost) -> str:
    if found.operator == "add" and not found.is_one_operators_doing:
        return "add the gradients up in float32: keep the weights in float32 and compute under autocast."
    if found.dtype == "float16":
        return "scale the loss with a GradScaler, or use bfloat16. If you do so already, run this layer in float32."
    return "run this line's forward in float32, with its weights, and outside any autocast."
