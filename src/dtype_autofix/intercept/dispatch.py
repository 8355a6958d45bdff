"""Asks a target's rules about a call, and carries out their plans."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from dtype_autofix.context import dynamo
from dtype_autofix.core import events
from dtype_autofix.intercept import fallbacks, faults
from dtype_autofix.intercept.calls import AFTER, ON_REFUSAL, UNTOUCHED, Call, Decline, Plan, Rule
from dtype_autofix.intercept.guard import (
    FAILED,
    RetryInOuterRule,
    guarded,
    guarded_repair,
    is_out_of_memory,
    warn_of_failure,
)

# Exactly these. Their subclasses mean something else: no memory, a singular matrix, a signal inside a compiler.
_REFUSALS = (RuntimeError, TypeError, ValueError, IndexError, NotImplementedError, AssertionError)

Rules = tuple[Rule, ...]
OnSuccess = Callable[[Call, Rule, Plan], None]


@dynamo.skip_frames_of
def any_wants(rules: Rules, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether a call passes the cheap test of any of these rules. A healthy call gets no further than this."""
    for rule in rules:
        try:
            if rule.when(*args, **kwargs):
                return True
        except Exception as error:
            warn_of_failure(rule.patch, error)
    return False


def run_before_rules(rules: Rules, call: Call) -> Any:
    """Everything that happens before a call is made. If a rule acts, the call's result is returned."""
    for rule in rules:
        outcome, named = UNTOUCHED, call._replace(names=rule.names)
        if rule.stage != ON_REFUSAL:
            if any_wants((rule,), call.args, call.kwargs):
                outcome = _run_unrefused(rule, rules, named)
        elif call.tracer and rule.will_refuse and guarded(rule.patch, rule.will_refuse, named) is True:
            outcome = _run_refused(rule, rules, named)
        if outcome is not UNTOUCHED:
            return outcome
    return UNTOUCHED


def attempt(rules: Rules, call: Call) -> Any:
    """Make a call, with the rules that have not yet acted on it. A mended call can hold a second fault."""
    call = Call(call.function, call.args, call.kwargs, call.tracer)
    if (outcome := run_before_rules(rules, call)) is not UNTOUCHED:
        return outcome
    try:
        return call.run()
    except Exception as error:
        if (outcome := repair(rules, call, error)) is UNTOUCHED:
            raise
        return outcome


def repair(rules: Rules, call: Call, error: Exception, on_success: OnSuccess | None = None) -> Any:
    """Give a refused call to the rules."""
    # A refusal under torch.jit.trace ends the trace without a word, so there is nothing to go on with.
    if _is_refusal(error) and call.tracer != "jit":
        for rule in rules:
            if rule.stage == ON_REFUSAL:
                outcome = _run_refused(rule, rules, call._replace(names=rule.names, error=error), on_success)
                if outcome is not UNTOUCHED:
                    return outcome
    return UNTOUCHED


def _run_refused(rule: Rule, rules: Rules, call: Call, on_success: OnSuccess | None = None) -> Any:
    """Under a tracer the refusal is only foreseen, so the call has no error."""
    plan, reason = _ask(rule, call)
    if reason and call.error is not None:
        _add_reason(call.error, rule.patch, reason)
    if plan is None:
        return UNTOUCHED
    try:
        outcome = _carry_out(plan, rule, rules, call)
    except Exception as second:
        if plan.commit or not _is_refusal(second):
            raise
        if call.error is not None:
            _pass_on_reasons(second, call.error, rule)
        return UNTOUCHED
    if on_success and outcome is not UNTOUCHED:
        guarded(rule.patch, on_success, call, rule, plan)
    return outcome


@dynamo.breaks_the_graph
def _run_unrefused(rule: Rule, rules: Rules, call: Call) -> Any:
    if rule.stage == AFTER:
        call = call._replace(result=attempt(_without(rule, rules), call))
    plan, reason = _ask(rule, call)
    if reason and rule.stage != AFTER:
        try:
            return attempt(_without(rule, rules), call)
        except Exception as error:
            _add_reason(error, rule.patch, reason)
            raise
    outcome = UNTOUCHED if plan is None else _carry_out(plan, rule, rules, call)
    return call.result if outcome is UNTOUCHED else outcome


def _ask(rule: Rule, call: Call) -> tuple[Plan | None, str]:
    """The rule's plan, or its reason for declining."""
    try:
        plan, reason = guarded_repair(rule.patch, _plan_of, rule, call), ""
    except Decline as declined:
        plan, reason = None, str(declined)
    if plan is FAILED or not (plan or reason):
        return None, ""
    expected = guarded(rule.patch, fallbacks.find, rule, fallbacks.error_at_stake(rule, call, plan))
    if expected is None:
        return plan, reason
    return None, "" if expected is FAILED or not expected.reason else reason or expected.reason


def _plan_of(rule: Rule, call: Call) -> Plan | None:
    plan = rule.decide(call)
    return plan._replace(call=call.with_casts(plan.replayed_casts)) if plan and plan.replayed_casts else plan


def _carry_out(plan: Plan, rule: Rule, rules: Rules, call: Call) -> Any:
    if plan.repairs and faults.is_strict():
        faults.refuse(faults.build_faults(plan, rule, call)[0])
    if plan.commit and guarded_repair(rule.patch, plan.commit) is FAILED:
        return UNTOUCHED
    try:
        if plan.call is None:
            result = call.result if rule.stage == AFTER else attempt(_without(rule, rules), call)
        else:
            result = attempt(_without(rule, rules) if plan.call.function is call.function else (), plan.call)
    except Exception:
        if plan.commit:  # The program's state has changed, and that is never silent.
            _announce(plan, rule, call)
        raise
    finally:
        if plan.cleanup:
            guarded(rule.patch, plan.cleanup)
    if plan.finish and (finished := guarded_repair(rule.patch, plan.finish, result)) is not FAILED:
        result = finished
    _announce(plan, rule, call)
    return result


def _announce(plan: Plan, rule: Rule, call: Call) -> None:
    for fault in faults.build_faults(plan, rule, call):
        events.publish(fault)


def _is_refusal(error: Exception) -> bool:
    return (type(error) in _REFUSALS and not is_out_of_memory(error)) or isinstance(error, RetryInOuterRule)


def _without(rule: Rule, rules: Rules) -> Rules:
    return tuple([other for other in rules if other is not rule])


def _pass_on_reasons(second: Exception, error: Exception, rule: Rule) -> None:
    """The first error stands, as it does without the package, and says what the mended call ran into."""
    if notes := getattr(second, "__notes__", None):
        error.__notes__ = list(dict.fromkeys([*getattr(error, "__notes__", ()), *notes]))
    elif str(second) != str(error) and not rule.is_last_resort:  # That was a guess, and its failure explains nothing.
        first_line = str(second).partition("\n")[0]
        _add_reason(error, rule.patch, f"with its dtypes mended, the call still fails: {first_line}")


def _add_reason(error: Exception, patch: str, reason: str) -> None:
    note = f"{events.PREFIX} Not repaired by {patch}: {reason}"
    # add_note needs Python 3.11. Before that, the advice at exit prints the notes.
    error.__notes__ = [*(other for other in getattr(error, "__notes__", ()) if other != note), note]
