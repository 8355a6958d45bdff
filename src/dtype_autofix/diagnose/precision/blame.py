"""Words the finding for a drift beyond ordinary rounding, once for each cause."""

from __future__ import annotations

import torch

from dtype_autofix.core.callsites import CallSite
from dtype_autofix.core.events import dtype_name
from dtype_autofix.diagnose import findings, operators, places
from dtype_autofix.diagnose.precision.history import Growth, Rounding

_STANDS_OUT = 3.0
"""The gain from which one operator is to blame, and not a long row of them."""


def tell(growth: Growth, share: float, what: str, read_at: CallSite) -> None:
    rounding, place = growth.rounding, growth.place
    # One rounded tensor may spoil several lines, and one line of the user's may run in several layers.
    is_known = rounding.is_blamed or (place.caller is places.USER and not findings.is_new(f"precision at {place.site}"))
    rounding.is_blamed = True
    if is_known:
        return
    operator = "a cast" if growth.operator in operators.CASTS else growth.operator
    grew = (
        f"grew here, in {operator}"
        if growth.operators_gain >= _STANDS_OUT
        else "built up over many steps, most of all here"
    )
    message = f"the error {grew}, and it spoils {what} at {read_at}. {_where_rounded(rounding)}"
    sizes = f"The drift from float32 is {share:,.0%}."
    finding = findings.Finding("precision_lost", growth.operator, rounding.dtype, message, _by_hand(growth), sizes)
    findings.tell(finding, place, explains=(place.site, rounding.place.site, *rounding.earlier_lines))


def _where_rounded(rounding: Rounding) -> str:
    place = rounding.place
    earlier = f", and before that at {' and '.join(map(str, rounding.earlier_lines))}" if rounding.earlier_lines else ""
    where = f"{place.site}{f' in {place.layer}' if place.layer else ''}{earlier}"
    return f"{rounding.member or 'Its operands'} had been rounded to {dtype_name(rounding.dtype)} at {where}."


def _by_hand(growth: Growth) -> str:
    rounding = growth.rounding
    if growth.place.is_backward and rounding.dtype is torch.float16:
        return "scale the loss with a GradScaler, or use bfloat16. If you do so already, run this layer in float32."
    if growth.place.is_backward:
        return "run this line's forward in float32, with autocast off."
    if rounding.member:
        return f"keep {rounding.member} in float32: save it before the cast at {rounding.place.site}, and put it back after."
    if growth.operators_gain < _STANDS_OUT:
        return "keep the running value in float32, or compute this layer in float32."
    if rounding.is_a_cast:
        return f"stay in float32 from {rounding.place.site} to here, with autocast off, and cast only the result."
    return (
        f"call .float() on the operands at {rounding.place.site}, stay in float32 from there to here, with autocast off, "
        "and cast only the result."
    )
