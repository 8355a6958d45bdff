"""The lines of advice that follow an error."""

from __future__ import annotations

import sys
import traceback
from typing import Any, NamedTuple

from dtype_autofix.advice import matching, raised
from dtype_autofix.core import engine, events, gates, registry
from dtype_autofix.core.public import StrictModeError
from dtype_autofix.output.text import printable

_MOST_OPERANDS = 6


class Match(NamedTuple):
    """A known dtype error, with its advice and the tensors of the call that raised it."""

    error: BaseException
    advice: registry.Advice
    operands: dict[str, Any]


def match_for(error: BaseException) -> Match | None:
    """Recognize an error, or the one that caused it."""
    if isinstance(error, StrictModeError):
        return None
    return next(filter(None, map(_find, filter(None, [error, error.__cause__]))), None)


def advice_for(error: BaseException) -> list[str]:
    notes = [note for note in getattr(error, "__notes__", ()) if str(note).startswith(events.PREFIX)]
    unprinted = notes if sys.version_info < (3, 11) else []
    if not (match := match_for(error)):
        return unprinted
    _, advice, operands = match
    dtypes = [f"{name} is {events.dtype_name(value.dtype)}" for name, value in operands.items()][:_MOST_OPERANDS]
    here = f" Here {', '.join(dtypes)}." if dtypes else ""
    lines = [advice.meaning + here]
    if not any(events.BY_HAND in note for note in notes):  # The usual fix may be the cast that a patch has declined.
        lines.append(f"{events.BY_HAND} {advice.by_hand}")
    if not notes:
        lines.append(f"Not repaired: {raised.why_out_of_reach(error) or _why_not_repaired(advice)}")
    lines.append(f"More: dtype-autofix explain {advice.id}")
    return unprinted + [f"{events.PREFIX} {printable(line)}" for line in lines]


def _find(error: BaseException) -> Match | None:
    try:
        message = str(error)
    except Exception:  # The traceback has already shown that this error cannot be printed.
        return None
    if not matching.find(message):
        return None
    # The error of a worker or of TorchScript has its own traceback in the message.
    has_own = "Traceback (most recent" in message or "Traceback of TorchScript" in message
    frames, operands = ([], {}) if has_own else (traceback.format_tb(error.__traceback__), raised.operands(error))
    dtypes = [events.dtype_name(operand.dtype) for operand in operands.values()]
    advice = matching.find(message, frames, dtypes)[0]
    return Match(error, advice, operands) if advice.applies is None or advice.applies(error, operands) else None


def _why_not_repaired(advice: registry.Advice) -> str:
    patch = registry.patches().get(advice.id)
    if patch is None:
        return advice.left_alone
    state = engine.state_of(patch.id)
    if state.state == "opt-in" and gates.version_gate(patch).is_open:
        return f"this repair is opt-in. Set DTYPE_AUTOFIX_ENABLE={patch.id}."
    if state.state == "off":
        return f"{patch.id} repairs this, but is {state.reason}."
    if state.state in ("skipped", "unaffected"):
        return f"{patch.id} does not apply here: {state.reason}."
    return advice.left_alone
