"""Asks a target's rules about a call, and carries out their plans."""

from __future__ import annotations

from typing import Any

from dtype_autofix.core import events
from dtype_autofix.intercept import dynamo, faults, late
from dtype_autofix.intercept.calls import Call, Decline, Plan, Rule
from dtype_autofix.intercept.guard import FAILED, Refusal, guarded, is_strict, refuse

BEFORE, ON_REFUSAL, AFTER = "before", "on refusal", "after"
UNTOUCHED: Any = object()
"""No rule has acted, so the call goes on, or its error stands."""

# Exactly these. Their subclasses mean something else: no memory, a singular matrix, a signal inside a compiler.
_REFUSALS = (RuntimeError, TypeError, ValueError, IndexError, NotImplementedError, AssertionError)

Rules = tuple[Rule, ...]


def look_first(rules: Rules, function: Any, args: Any, kwargs: Any, tracer: str | None = None) -> Any:
    """Everything that happens before a call is made. A healthy call gets no further than each rule's cheap test."""
    for rule in rules:
        if rule.stage != ON_REFUSAL:
            if rule.when is None or guarded(rule.patch, _passes_test, rule, args, kwargs) is True:
                outcome = _examine(rule, rules, function, args, kwargs, tracer)
                if outcome is not UNTOUCHED:
                    return outcome
        elif tracer and rule.foresee:
            call = Call(function, args, kwargs, tracer, rule.names)
            if guarded(rule.patch, rule.foresee, call) is True:
                outcome = _mend(rule, rules, call)
                if outcome is not UNTOUCHED:
                    return outcome
    return UNTOUCHED


def attempt(rules: Rules, call: Call) -> Any:
    """Make a call, with the rules that have not yet acted on it. A mended call can hold a second fault."""
    outcome = look_first(rules, call.function, call.args, call.kwargs, call.tracer) if rules else UNTOUCHED
    if outcome is not UNTOUCHED:
        return outcome
    try:
        return call.run()
    except Exception as error:
        outcome = repair(rules, call, error)
        if outcome is UNTOUCHED:
            raise
        return outcome


def repair(rules: Rules, call: Call, error: Exception, on_success: Any = None) -> Any:
    """Give a refused call to the rules."""
    # A refusal under torch.jit.trace ends the trace without a word, so there is nothing to go on with.
    if _is_refusal(error) and call.tracer != "jit":
        for rule in rules:
            if rule.stage == ON_REFUSAL:
                outcome = _mend(rule, rules, call._replace(names=rule.names, outcome=error), on_success)
                if outcome is not UNTOUCHED:
                    return outcome
    return UNTOUCHED


def _mend(rule: Rule, rules: Rules, call: Call, on_success: Any = None) -> Any:
    error = call.outcome
    try:
        plan = guarded(rule.patch, _plan_of, rule, call)
    except Decline as reason:
        if error is not None:
            add_reason(error, rule.patch, str(reason))
        return UNTOUCHED
    if plan is None or plan is FAILED or _stands_aside(rule, error or RuntimeError()):
        return UNTOUCHED
    try:
        outcome = _carry_out(plan, rule, rules, call)
    except Exception as second:
        if plan.commit or not _is_refusal(second):
            raise
        if error is not None:
            _pass_on_reasons(second, error, rule.patch)
        return UNTOUCHED
    if on_success and outcome is not UNTOUCHED:
        guarded(rule.patch, on_success, call, rule, plan)
    return outcome


def _plan_of(rule: Rule, call: Call) -> Plan | None:
    plan = rule.decide(call)
    if plan is None or not plan.mend:
        return plan
    return plan._replace(call=call.replace({name: step(call.get(name)) for name, step in plan.mend.items()}))


def _passes_test(rule: Any, args: Any, kwargs: Any) -> bool:
    return bool(rule.when(*args, **kwargs))


@dynamo.breaks_the_graph
def _examine(rule: Rule, rules: Rules, function: Any, args: Any, kwargs: Any, tracer: str | None) -> Any:
    call = Call(function, args, kwargs, tracer, rule.names, UNTOUCHED)
    if rule.stage == AFTER:
        call = call._replace(outcome=attempt(_without(rule, rules), call))
    try:
        plan = guarded(rule.patch, _plan_of, rule, call)
    except Decline as decline:
        plan, reason = None, str(decline)
    else:
        reason = ""
    if reason and rule.stage == BEFORE:
        try:
            return attempt(_without(rule, rules), call)
        except Exception as error:
            add_reason(error, rule.patch, reason)
            raise
    outcome = UNTOUCHED if plan is None or plan is FAILED else _carry_out(plan, rule, rules, call)
    return call.outcome if outcome is UNTOUCHED else outcome


def _carry_out(plan: Plan, rule: Rule, rules: Rules, call: Call) -> Any:
    if plan.repairs and is_strict():
        refuse(faults.of(plan, rule, call)[0])
    if plan.commit and guarded(rule.patch, plan.commit) is FAILED:
        return UNTOUCHED
    try:
        if plan.call is None:
            result = call.outcome if rule.stage == AFTER else attempt(_without(rule, rules), call)
        else:
            result = attempt(_without(rule, rules) if plan.call.function is call.function else (), plan.call)
    except Exception:
        if plan.commit:  # The program's state has changed, and that is never silent.
            _announce(plan, rule, call)
        raise
    finally:
        if plan.cleanup:
            guarded(rule.patch, plan.cleanup)
    if plan.finish and (finished := guarded(rule.patch, plan.finish, result)) is not FAILED:
        result = finished
    _announce(plan, rule, call)
    return result


def _announce(plan: Plan, rule: Rule, call: Call) -> None:
    for fault in faults.of(plan, rule, call):
        events.publish(fault)


def _is_refusal(error: Exception) -> bool:
    return type(error) in _REFUSALS or isinstance(error, Refusal)


def _stands_aside(rule: Rule, error: Exception) -> bool:
    if not rule.spares_fallbacks:
        return False
    fallbacks = late.module("dtype_autofix.intercept.fallbacks")
    return guarded(rule.patch, fallbacks.has_its_own, rule.patch, error) is not False


def _without(rule: Rule, rules: Rules) -> Rules:
    return tuple([other for other in rules if other is not rule])


def _pass_on_reasons(second: Exception, error: Exception, patch: str) -> None:
    """The first error stands, as it does without the package, and says what the mended call ran into."""
    if notes := getattr(second, "__notes__", None):
        error.__notes__ = list(dict.fromkeys([*getattr(error, "__notes__", ()), *notes]))
    elif str(second) != str(error):
        add_reason(error, patch, f"with its dtypes mended, the call still fails: {str(second).partition(chr(10))[0]}")


def add_reason(error: Exception, patch: str, reason: str) -> None:
    note = f"{events.PREFIX} Not repaired by {patch}: {reason}"
    # add_note needs Python 3.11. Before that, the advice at exit prints the notes.
    error.__notes__ = [*(other for other in getattr(error, "__notes__", ()) if other != note), note]
