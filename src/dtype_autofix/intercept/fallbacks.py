"""Decides whether a repair has to stand aside, because the program expects the error and has a fallback for it."""

from __future__ import annotations

from typing import TYPE_CHECKING

from dtype_autofix.core import registry
from dtype_autofix.intercept.calls import ON_REFUSAL, Call, Plan, Rule
from dtype_autofix.intercept.guard import RetryInOuterRule

if TYPE_CHECKING:  # The functions import these, so that a healthy program does not pay for that.
    from dtype_autofix.source.handler_bodies import Raised
    from dtype_autofix.source.handlers import Expectation


def error_at_stake(rule: Rule, call: Call, plan: Plan | None) -> Raised | None:
    """The error that the program would get without the repair. None if there is none, or no handler is to get it."""
    from dtype_autofix.source.handler_bodies import Raised

    if not can_stand_aside(rule.patch) or isinstance(call.error, RetryInOuterRule):
        return None
    if call.error is not None:
        return Raised.of(type(call.error), message=str(call.error))
    kinds = (RuntimeError,) if rule.stage == ON_REFUSAL else plan.averts if plan else ()
    return Raised.of(*kinds) if kinds else None


def can_stand_aside(patch_id: str) -> bool:
    """A patch that the user has asked for by name repairs under any handler. So do the package's own hooks."""
    patch = registry.patches().get(patch_id)
    return patch is not None and not patch.is_asked_for()


def find(rule: Rule, error: Raised | None) -> Expectation | None:
    from dtype_autofix.source import handlers

    return handlers.find(error, rule.is_an_operator) if error else None


def is_expected(patch_id: str, kind: type[Exception]) -> bool:
    """For a repair that acts outside a rule, as in backward."""
    from dtype_autofix.source import handler_bodies, handlers

    return can_stand_aside(patch_id) and handlers.find(handler_bodies.Raised.of(kind), is_an_operator=False) is not None
