"""Prints advice after the traceback of a dtype error that ends the program, a notebook cell or a prompt's line.

In a program it works from atexit and leaves sys.excepthook alone: libraries behave differently once that is set,
and many replace it without calling the one before.
"""

from __future__ import annotations

import atexit
import sys
import traceback
from collections.abc import Callable
from types import ModuleType, TracebackType
from typing import Any

from dtype_autofix import gates, matching, notices, registry
from dtype_autofix.text import printable

IPYTHON = "IPython.core.interactiveshell"


def watch() -> None:
    if not (sys.flags.inspect or hasattr(sys, "ps1")):
        atexit.register(_advise_at_exit)
        return
    previous = sys.excepthook

    def excepthook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        previous(kind, error, trace)
        _advise(error)

    sys.excepthook = excepthook


def watch_ipython(module: ModuleType) -> None:
    from dtype_autofix.wrapping import Wrap

    Wrap(module, "InteractiveShell.showtraceback", _with_advice).apply("advice")


def _with_advice(original: Callable[..., Any]) -> Callable[..., Any]:
    def showtraceback(*args: Any, **kwargs: Any) -> Any:
        error = sys.exc_info()[1]
        result = original(*args, **kwargs)
        if error is not None:
            _advise(error)
        return result

    return showtraceback


def _advise_at_exit() -> None:
    error, trace = getattr(sys, "last_value", None), getattr(sys, "last_traceback", None)
    # pytest and IPython set these for errors that they caught, which did not reach the outermost frame.
    if error is not None and trace is not None and trace.tb_frame.f_back is None:
        _advise(error)


def _advise(error: BaseException) -> None:
    for line in advice_for(error):
        print(line, file=sys.stderr)


def advice_for(error: BaseException) -> list[str]:
    if isinstance(error, notices.StrictModeError):
        return []
    notes = [note for note in getattr(error, "__notes__", ()) if str(note).startswith(notices.PREFIX)]
    unprinted = notes if sys.version_info < (3, 11) else []
    advice = _find(error) or (error.__cause__ and _find(error.__cause__))
    if not advice:
        return unprinted
    lines = [advice.meaning, f"Fix by hand: {advice.by_hand}"]
    if not notes:
        lines.append(f"Not repaired: {why_not_repaired(advice)}")
    lines.append(f"More: dtype-autofix explain {advice.id}")
    return unprinted + [f"{notices.PREFIX} {printable(line)}" for line in lines]


def _find(error: BaseException) -> registry.Advice | None:
    try:
        message = str(error)
    except Exception:  # The traceback has already shown that this error cannot be printed.
        return None
    # A worker's error comes with its own traceback in the message.
    frames = [] if "Traceback (most recent" in message else traceback.format_tb(error.__traceback__)
    return next(iter(matching.find(message, frames)), None)


def why_not_repaired(advice: registry.Advice) -> str:
    from dtype_autofix import engine

    patch = registry.patches().get(advice.id)
    if patch is None:
        return advice.left_alone
    state = engine.state_of(patch)
    if state.state == "opt-in" and gates.version_gate(patch).is_open:
        return f"this repair is opt-in. Set DTYPE_AUTOFIX_ENABLE={patch.id}, or DTYPE_AUTOFIX=all."
    if state.state == "off":
        return f"{patch.id} repairs this, but is {state.reason}."
    if state.state in ("skipped", "unaffected"):
        return f"{patch.id} does not apply here: {state.reason}."
    return advice.left_alone
