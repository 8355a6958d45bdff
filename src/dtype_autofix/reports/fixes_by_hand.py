"""The advice that ends each finding. It asks only for edits that the user can make, and that have an effect there."""

from __future__ import annotations

import functools
import re

from dtype_autofix.recording import findings
from dtype_autofix.recording.findings import Blame, Symptom
from dtype_autofix.recording.records import Location

_AUTOCAST_OFF = "inside torch.autocast(device_type, enabled=False)"
_ONCE_SMALL = "only once the values are small again, as after a softmax, a mean or a norm"
_BEFORE_A_LAYER = "before the next half-precision layer"
_FLOAT32_ARGUMENTS = (
    "float32 arguments that have not been rounded, and keep its object's weights and buffers in float32"
)
_USUAL_NANS = "0 / 0, 0 * inf, the root or log of a negative number, or a row that is all masked."


def _layer(location: Location) -> str:
    """One finding stands for all of a model's numbered blocks, so the advice has to cover them too."""
    if re.search(r"\.\d+\.", location.layer):
        return f"{location.layer} (and the same layer of each later block)"
    return f"layer {location.layer}" if location.layer[:1].isdigit() else location.layer


def _widen(location: Location, dtype: str, when: str) -> str:
    """How to run an operator in float32, and `when` to cast its result back."""
    outside = f", {_AUTOCAST_OFF}" if location.is_under_autocast else ""
    if location.is_backward:
        how = "run this line's forward in float32, with its weights, and outside any autocast"
    elif location.is_editable:
        how = (
            f"compute this in float32{outside}, from float32 operands"
            if outside
            else "compute this in float32: call .float() on its operands"
        )
    elif location.library and "bitsandbytes" in location.library.file:
        how = f"give {_layer(location) or 'this layer'} a compute dtype of float32, and float32 inputs{outside}"
    elif location.layer:
        how = f"run {_layer(location)} in float32{outside}, with float32 weights and inputs"
    else:
        how = f"give this call {_FLOAT32_ARGUMENTS}{outside}"
    return f"{how}. Cast back to {dtype} {when}."


@functools.singledispatch
def for_symptom(symptom: Symptom) -> str:
    raise NotImplementedError(type(symptom))


@for_symptom.register(findings.Overflow)
@for_symptom.register(findings.UnmeasuredOverflow)
def _overflow(found: Symptom) -> str:
    if isinstance(found, findings.Overflow) and found.is_beyond_float32:
        return "make the operands smaller first, as softmax does by subtracting their maximum."
    location = found.location
    is_the_users_cast = location.is_editable and not (location.is_backward or location.is_under_autocast)
    if is_the_users_cast and found.operator in ("to_copy", "copy"):
        widen = f"stay in float32 here. Cast to {found.dtype} {_ONCE_SMALL}."
    else:
        widen = _widen(location, found.dtype, _BEFORE_A_LAYER if location.is_backward else _ONCE_SMALL)
    # bfloat16 has the range, but may turn a loud fault into a silent one.
    return f"{widen} Or use bfloat16, and check it with --precision." if found.dtype == "float16" else widen


@for_symptom.register
def _running_variance_overflow(found: findings.RunningVarianceOverflow) -> str:
    return "keep this layer in float32, and use autocast in place of .half()."


@for_symptom.register
def _not_a_number(found: findings.NotANumber) -> str:
    if found.blame:
        return _for_a_blame(found.blame, is_up_to_a_nan=True)
    return f"{'' if found.caused_by_dtype is False else 'if float32 has it too, '}look for {_USUAL_NANS}"


@for_symptom.register
def _inf_from_rounding(found: findings.InfFromRounding) -> str:
    return _for_a_blame(found.blame, is_up_to_a_nan=True)


@for_symptom.register
def _not_a_number_in_update(found: findings.NotANumberInUpdate) -> str:
    if found.has_infinite_gradients:
        return "look for the root or log of 0, or a loss that diverges."
    weights = "keep the weights in float32 and compute under autocast. Also " if found.dtype == "bfloat16" else ""
    return f"{weights}check that the optimizer's eps is above 0."


@for_symptom.register
def _zero_constant(found: findings.ZeroConstant) -> str:
    widen = _widen(found.location, "float16", "after the division, root or log that the constant protects")
    return f"use an epsilon that float16 holds, such as 1e-4, or {widen}" if not found.location.library else widen


@for_symptom.register
def _whole_numbers_rounded(found: findings.WholeNumbersRounded) -> str:
    wider, location = "float64" if found.dtype == "float32" else "float32", found.location
    keep = f"keep positions and ids in int64 or {wider}, and cast only what is computed from them."
    if not location.is_editable and wider == "float32" and (location.layer or location.library):
        return _widen(location, found.dtype, _BEFORE_A_LAYER)
    return f"{keep} Run this {_AUTOCAST_OFF}." if location.is_under_autocast else keep


@for_symptom.register
def _updates_lost(found: findings.UpdatesLost) -> str:
    return f"keep the average or the total in float32. Cast a copy back to {found.dtype} where a layer needs it."


@for_symptom.register
def _optimizer_state_rounded(found: findings.OptimizerStateRounded) -> str:
    return "after load_state_dict, put the checkpoint's float32 tensors back into optimizer.state."


@for_symptom.register
def _integers_wrapped(found: findings.IntegersWrapped) -> str:
    how = (
        "widen an operand first, as in a.int() - b" if found.location.is_editable else "give this call int32 arguments"
    )
    return f"{how}. Cast back to {found.dtype} only after a clamp to {found.lowest}..{found.highest}."


@for_symptom.register
def _no_gradient(found: findings.NoGradient) -> str:
    return "call torch.clear_autocast_cache() after the no_grad forward, or give each forward its own autocast block."


@for_symptom.register
def _mask_hides_nothing(found: findings.MaskHidesNothing) -> str:
    return (
        "give an additive mask: 0 where a token may be seen, and torch.finfo(dtype).min where it is hidden. A bool "
        "mask also does for scaled_dot_product_attention (True is seen) and nn.MultiheadAttention (True is hidden), "
        "but not for eager attention."
    )


@for_symptom.register
def _imaginary_part_dropped(found: findings.ImaginaryPartDropped) -> str:
    if found.operator == "copy":
        return "make the weight complex before this line copies into it, with dtype=torch.complex64."
    return (
        "keep complex weights out of the cast: give .to() only the device, or store the weight as "
        "torch.view_as_real(weight), and use torch.view_as_complex(weight.to(torch.float32)) in forward."
    )


@for_symptom.register
def _dtype_origin(found: findings.DtypeOrigin) -> str:
    if found.is_too_wide:
        location = found.location
        entry = _layer(location) if location.layer and not location.is_editable else "this call"
        return (
            f"cast it to {found.wanted_dtype or 'the dtype of the other operands'} as it enters {entry}. Keep "
            f"{found.dtype} until then, since an earlier cast would round what is computed in between."
        )
    if found.repair is None:
        return "if that is not the dtype that you meant, give the right one here with dtype= or .to()."
    if not found.wanted_dtype:
        return found.repair.by_hand
    how = "make it {} here." if found.location.is_editable else "cast what this line returns to {}."
    back = f" Cast back to {found.dtype} {_BEFORE_A_LAYER}, if there is one." if found.dtype.endswith("float16") else ""
    return how.format(found.wanted_dtype) + back


@for_symptom.register
def _float64_spread(found: findings.Float64Spread) -> str:
    return f"cast it with .to(torch.{found.model_dtype}) just before it meets an activation."


@for_symptom.register
def _precision_lost(found: findings.PrecisionLost) -> str:
    return _for_a_blame(found.blame, is_up_to_a_nan=False)


def _for_a_blame(blame: Blame, is_up_to_a_nan: bool) -> str:
    location, site, layer = blame.location, blame.rounded_at.site, blame.rounded_at.layer
    back = f"Cast only the last result back to {blame.dtype}, {_BEFORE_A_LAYER}."
    if location.is_backward:
        return _for_gradients(blame)
    if blame.rounded_weight:
        return (
            f"keep {blame.rounded_weight} in float32: save it before the cast at {site}, and put it back after. {back}"
        )
    if not location.is_editable and (blame.is_one_operators_doing or is_up_to_a_nan):
        return _inside_a_library(blame)
    if is_up_to_a_nan:
        return f"compute in float32, outside any autocast, from the lines that rounded up to this one. {back}"
    if not blame.is_one_operators_doing:
        return f"keep a running value in float32. For a layer, run it and its neighbours in float32. {back}"
    if blame.has_underflowed:
        return (
            "this result is too small for float16. Compute it in float32, outside any autocast, and cast back only "
            "what is large enough again."
        )
    if blame.rounded_by_a_cast and not (blame.also_rounded_at or layer):
        return f"stay in float32: leave out the cast at {site} and any autocast. {back}"
    widen = (
        "compute this line, and the lines that rounded, in float32 and outside any autocast: upcast their inputs. "
        + back
    )
    if layer and layer != location.layer:
        return (
            f"{widen} Do so for {layer} too, and for its weights. If the finding then names an earlier layer, the "
            "result is too small for the model's own rounding, and the whole model needs float32."
        )
    return widen


def _inside_a_library(blame: Blame) -> str:
    """The lines are not the user's, so the advice is about the layers or the call around them."""
    layers = " and ".join(dict.fromkeys(filter(None, map(_layer, [blame.rounded_at, blame.location]))))
    if layers:
        how = f"run {layers} in float32, outside any autocast, with float32 weights and inputs"
    else:
        how = f"outside any autocast, give the call at {blame.location.site} {_FLOAT32_ARGUMENTS}"
    sites = [each.site for each in (blame.rounded_at, *blame.also_rounded_at) if not each.layer]
    first = next((each for each in reversed(sites) if each != blame.location.site), None)
    earlier = f" Stay in float32 from {first} on." if first else ""
    return f"{how}.{earlier} Cast the result back to {blame.dtype} {_BEFORE_A_LAYER}."


def _for_gradients(blame: Blame) -> str:
    if blame.operator == "add" and not blame.is_one_operators_doing:
        return "add the gradients up in float32: keep the weights in float32 and compute under autocast."
    widen = _widen(blame.location, blame.dtype, _BEFORE_A_LAYER)
    return (
        f"scale the loss with a GradScaler, or use bfloat16. If you do so already, {widen}"
        if blame.dtype == "float16"
        else widen
    )
