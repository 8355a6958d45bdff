"""Words the finding for a drift beyond ordinary rounding, once for each cause."""

from __future__ import annotations

import torch

from dtype_autofix.core.callsites import CallSite
from dtype_autofix.core.events import dtype_name
from dtype_autofix.diagnose import findings, operators, places
from dtype_autofix.diagnose.precision.history import Growth, Rounding, lines_of

_IN_WORDS = {"rsub": "sub", **dict.fromkeys(operators.CASTS, "a cast")}


def tell(growth: Growth, share: float, what: str, read_at: CallSite) -> None:
    rounding, place = growth.roundings[0], growth.place
    others = lines_of(growth.roundings, but=rounding.place.site)
    # One rounded tensor may spoil several lines. A line may run in several layers, and a layer from several lines.
    code = place.layer if place.layer and place.caller is not places.USER else place.site
    is_new = findings.is_new(f"the precision of {code}") and not rounding.is_blamed
    rounding.is_blamed = True
    if is_new:
        message = f"the error {_how(growth)}, and it spoils {what} at {read_at}. {_where_rounded(rounding, others)}"
        sizes = f"The drift from float32 is {share:,.0%}."
        finding = findings.Finding(
            "precision_lost", growth.operator, rounding.dtype, message, _by_hand(growth, others), sizes
        )
        findings.tell(finding, place, explains=(place.site, rounding.place.site, *others))


def _how(growth: Growth) -> str:
    operator = _IN_WORDS.get(growth.operator, growth.operator)
    if growth.has_a_steep_operator:
        return f"grew here, in {operator}"
    return "built up over many operators, most of all here"


def _where_rounded(rounding: Rounding, others: list[CallSite]) -> str:
    where = " and ".join([rounding.place.describe(), *map(str, others)])
    return f"{rounding.member or 'The operands'} had been rounded to {dtype_name(rounding.dtype)} at {where}."


def _by_hand(growth: Growth, others: list[CallSite]) -> str:
    rounding = growth.roundings[0]
    site, layer = rounding.place.site, rounding.place.layer
    if growth.place.is_backward:
        return _by_hand_for_gradients(growth)
    if rounding.member:
        return f"keep {rounding.member} in float32: save it before the cast at {site}, and put it back after."
    if not growth.has_a_steep_operator:
        return "keep a running value in float32. For a layer, run it and its neighbours in float32."
    if growth.has_underflowed:
        return "this result is too small for float16. Compute it in float32, outside any autocast, and keep it there."
    if rounding.is_a_cast and not (others or layer):
        return f"stay in float32: leave out the cast at {site} and any autocast, and cast only this line's result."
    widen = (
        "compute this line and all those that rounded in float32, outside any autocast. Widen what goes in with "
        ".float() or dtype=torch.float32, and cast only the last result."
    )
    if layer and layer != growth.place.layer:
        return (
            f"{widen} Do so for {layer} too, and for its weights. If the finding then names an earlier layer, the "
            "result is too small for the model's own rounding, and the whole model needs float32."
        )
    return widen


def _by_hand_for_gradients(growth: Growth) -> str:
    if growth.operator == "add" and not growth.has_a_steep_operator:
        return "add the gradients up in float32: keep the weights in float32 and compute under autocast."
    if growth.roundings[0].dtype is torch.float16:
        return "scale the loss with a GradScaler, or use bfloat16. If you do so already, run this layer in float32."
    return "run this line's forward in float32, with its weights, and outside any autocast."
