"""Follows a refused call's error up the stack, to find out whether the program expects it.

Serializers try `.numpy()` and fall back to raw bits, libraries probe for kernels, and tests assert errors. Those
programs are correct, so their errors must stand. A handler that only logs, cleans up or raises again is no fallback.
docs/usage.md has the rule.
"""

from __future__ import annotations

import functools
import sys
import traceback
from typing import Any, NamedTuple

from dtype_autofix.core.callsites import site_at
from dtype_autofix.source import handler_bodies, lookups, statements, try_blocks
from dtype_autofix.source.handler_bodies import Raised
from dtype_autofix.source.statements import Statement
from dtype_autofix.source.try_blocks import Handler

_EXPECTS = "expects this error"
_EXPECTING_CLASSES = ("RaisesExc", "RaisesContext", "_AssertRaisesContext")
_HAND_ERRORS_ON = ("torch", "asyncio")
"""What these catch, they raise again to their caller."""
_MOST_INSTRUCTIONS = 8192


class Expectation(NamedTuple):
    reason: str
    """For the note on the error. It is empty where a test matches the error's text, which includes its notes."""
    is_of_a_test: bool = False


class _Instruction:
    """What is known of one running instruction. It holds the code, so that no other code gets the same id."""

    def __init__(self, statement: Statement) -> None:
        self.code, self.is_thin = statement.f_code, statements.is_thin(statement)
        self.hands_errors_on = statement.module.partition(".")[0] in _HAND_ERRORS_ON
        # A comprehension or a function of NumPy has no handler that was written with this call in mind.
        self.handlers = [] if self.is_thin else try_blocks.handlers_around(statement)
        self.contexts = [] if self.is_thin else try_blocks.context_variables(statement)


_instructions: dict[tuple[int, int], _Instruction] = {}


def find(raised: Raised, is_an_operator: bool) -> Expectation | None:
    """Return the part of the program that expects the error of the call that is running, if there is one.

    Any handler right around an operator's own statement is taken for a probe, even one that only logs.
    """
    is_own_statement, is_decided = is_an_operator, False
    for frame in statements.running():
        instruction = _instructions.get((id(frame.f_code), frame.f_lasti)) or _read(frame)
        if instruction.contexts and _holds_an_assertion(frame, instruction.contexts):
            return Expectation("", is_of_a_test=True)
        if instruction.handlers and (is_own_statement or not instruction.hands_errors_on):
            keeper, raised, is_decided = _follow(instruction, raised, is_own_statement, is_decided)
            if keeper:
                return _expectation_of(keeper)
        is_own_statement = is_own_statement and instruction.is_thin
    if _fallback_has_met_it_again():
        return Expectation(f"a handler that {_EXPECTS} has run the same statement again.")
    return None


def _read(frame: Any) -> _Instruction:
    if len(_instructions) >= _MOST_INSTRUCTIONS:
        _instructions.clear()
    return _instructions.setdefault((id(frame.f_code), frame.f_lasti), _Instruction(Statement.of(frame)))


@functools.lru_cache(maxsize=1024)
def _follow(
    instruction: _Instruction, raised: Raised, is_own_statement: bool, is_decided: bool
) -> tuple[Handler | None, Raised, bool]:
    """Take the error through one frame. Return the handler that keeps it, what goes on, and whether it was caught."""
    passed = None
    for handler in instruction.handlers:
        # A library that has caught the error may raise another for it later, as scikit-learn does after its fits.
        if handler.block is passed or not (handler.takes(raised.classes) or (is_decided and handler.is_an_assertion)):
            continue
        if handler.is_an_assertion:
            return handler, raised, True
        passed = handler.block  # Its other clauses do not see what this one raises.
        # Every host has a handler for an exit, and none of them is a fallback.
        if is_decided or ("SystemExit" in raised.classes and not handler.is_users):
            continue
        body = handler_bodies.read(handler, raised)
        if body.passes_on:
            raised = body.passes_on
        elif is_own_statement or _is_a_fallback(handler, body):
            return handler, raised, True
        else:
            is_decided = True
    return None, raised, is_decided


def _is_a_fallback(handler: Handler, body: handler_bodies.Body) -> bool:
    if body.is_about_this_fault:
        return True
    if body.only_reports:
        return False
    return not handler.is_a_catch_all or (handler.is_users and not (body.logs or body.uses_the_error))


def _expectation_of(handler: Handler) -> Expectation:
    reason = f"`{handler.text}` at {site_at(handler.statement.f_code.co_filename, handler.line)} {_EXPECTS}."
    return Expectation("" if handler.may_match_text else reason, handler.is_an_assertion)


def _holds_an_assertion(frame: Any, names: list[Any]) -> bool:
    """Whether the statement is under `with expectation:`, and the test was given `pytest.raises` for that."""
    variables = statements.variables_of(frame)
    return any(type(lookups.value_of(name, variables)).__name__ in _EXPECTING_CLASSES for name in names)


def _fallback_has_met_it_again() -> bool:
    """Whether the error that is being handled was kept, and came from this very statement.

    `except TypeError: metric(x)` was written for another fault. Repairing its call would drop an argument unnoticed.
    """
    error = sys.exc_info()[1]
    while error is not None:
        if any(_EXPECTS in str(note) for note in getattr(error, "__notes__", ())):
            caller = statements.calling_statement()
            lines = traceback.walk_tb(error.__traceback__)
            if any(frame.f_code is caller.f_code and line == caller.f_lineno for frame, line in lines):
                return True
        error = error.__context__
    return False
