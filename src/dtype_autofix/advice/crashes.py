"""Prints advice after the traceback of a dtype error that ends the program, a notebook cell or a prompt's line.

In a program it works from atexit and leaves sys.excepthook alone: libraries behave differently once that is set,
and many replace it without calling the one before.
"""

from __future__ import annotations

import atexit
import sys
import traceback
from types import ModuleType, TracebackType

from dtype_autofix.core import engine, events, gates, registry
from dtype_autofix.intercept.calls import Call, Plan
from dtype_autofix.intercept.guard import StrictModeError
from dtype_autofix.output.text import printable


def watch() -> None:
    engine.when_imported("IPython.core.interactiveshell", _watch_ipython)
    if not (sys.flags.inspect or hasattr(sys, "ps1")):
        atexit.register(_advise_at_exit)
        return
    previous = sys.excepthook

    def excepthook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        previous(kind, error, trace)
        _advise(error)

    sys.excepthook = excepthook


def _watch_ipython(module: ModuleType) -> None:
    from dtype_autofix.intercept.rules import before

    for change in before(module, "InteractiveShell.showtraceback", _advise_afterwards):
        change.apply("the advice in IPython")


def _advise_afterwards(call: Call) -> Plan | None:
    error = sys.exc_info()[1]
    return None if error is None else Plan(cleanup=lambda: _advise(error))


def _advise_at_exit() -> None:
    error, trace = getattr(sys, "last_value", None), getattr(sys, "last_traceback", None)
    # pytest and IPython set these for errors that they caught, which did not reach the outermost frame.
    if error is not None and trace is not None and trace.tb_frame.f_back is None:
        _advise(error)


def _advise(error: BaseException) -> None:
    for line in advice_for(error):
        print(line, file=sys.stderr)


def advice_for(error: BaseException) -> list[str]:
    if isinstance(error, StrictModeError):
        return []
    notes = [note for note in getattr(error, "__notes__", ()) if str(note).startswith(events.PREFIX)]
    unprinted = notes if sys.version_info < (3, 11) else []
    advice = _find(error) or (error.__cause__ and _find(error.__cause__))
    if not advice:
        return unprinted
    lines = [advice.meaning, f"Fix by hand: {advice.by_hand}"]
    if not notes:
        lines.append(f"Not repaired: {why_not_repaired(advice)}")
    lines.append(f"More: dtype-autofix explain {advice.id}")
    return unprinted + [f"{events.PREFIX} {printable(line)}" for line in lines]


def _find(error: BaseException) -> registry.Advice | None:
    from dtype_autofix.advice import matching

    try:
        message = str(error)
    except Exception:  # The traceback has already shown that this error cannot be printed.
        return None
    # A worker's error comes with its own traceback in the message.
    frames = [] if "Traceback (most recent" in message else traceback.format_tb(error.__traceback__)
    return next(iter(matching.find(message, frames)), None)


def why_not_repaired(advice: registry.Advice) -> str:
    patch = registry.patches().get(advice.id)
    if patch is None:
        return advice.left_alone
    state = engine.state_of(patch.id)
    if state.state == "opt-in" and gates.version_gate(patch).is_open:
        return f"this repair is opt-in. Set DTYPE_AUTOFIX_ENABLE={patch.id}, or DTYPE_AUTOFIX=all."
    if state.state == "off":
        return f"{patch.id} repairs this, but is {state.reason}."
    if state.state in ("skipped", "unaffected"):
        return f"{patch.id} does not apply here: {state.reason}."
    return advice.left_alone
