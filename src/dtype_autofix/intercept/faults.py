"""Publishes a patch's repairs and warnings as events, or refuses them in strict mode."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NoReturn

from dtype_autofix.core import events, registry
from dtype_autofix.core.callsites import site_at
from dtype_autofix.core.events import Diagnostic, Fault, Repair
from dtype_autofix.core.public import StrictModeError
from dtype_autofix.core.tensors import is_layer, is_tensor, tensors_in
from dtype_autofix.edits.casts import Cast
from dtype_autofix.intercept.calls import Call, Plan, Rule
from dtype_autofix.intercept.guard import FAILED, guarded
from dtype_autofix.source import stack

operand_subscribers: list[Callable[[Fault, Any], None]] = []
"""These are given each repair as it will be announced, with each operand that was wrong."""
repair_subscribers: list[Callable[[Fault, list[Cast]], None]] = []
"""These are given every repair of a call, with what it changed. While there is one, no repair is replayed."""
_worded: dict[tuple[Fault, int], Fault] = {}
"""Finding a fault's layer and its fix takes time, so each instruction's are kept."""


def build_faults(plan: Plan, rule: Rule, call: Call) -> list[Fault]:
    return [build_fault(rule.patch, repair, plan, call) for repair in plan.repairs]


def build_fault(patch: str, repair: Repair, plan: Plan, call: Call) -> Fault:
    user = stack.users_frame()
    fault = Fault(patch, site_at(user.f_code.co_filename, user.f_lineno), repair)
    # While a graph is traced, the stack is the compiler's and not the program's.
    if repair.detail or call.tracer == "graph":
        return fault
    for subscriber in repair_subscribers:
        guarded("fix", subscriber, fault, _casts_of(plan, repair, call))
    if (key := (fault, user.f_lasti)) not in _worded:
        worded = guarded("the wording of a notice", _word, fault, repair, call, plan)
        _worded[key] = fault if worded is FAILED else worded
    for operand_subscriber in operand_subscribers:
        for cast in _casts_of(plan, repair, call):
            if is_tensor(cast.old):
                guarded("diagnose", operand_subscriber, _worded[key], cast.old)
    return _worded[key]


def _word(fault: Fault, repair: Repair, call: Call, plan: Plan) -> Fault:
    from dtype_autofix.edits import notice  # A healthy program does not pay for this import.

    return notice.with_layer_and_edit(fault, _casts_of(plan, repair, call))


def _casts_of(plan: Plan, repair: Repair, call: Call) -> list[Cast]:
    if plan.changed:
        return [Cast(old, new, name, repair) for name, old, new in plan.changed]
    mended = plan.call
    if mended is None or mended.function is not call.function or any(map(is_layer, call.args[:1])):
        return []
    names, casts = dict(enumerate(call.names)), []
    for place in (*range(min(len(call.args), len(mended.args))), *(call.kwargs.keys() & mended.kwargs.keys())):
        old, new = call.get(place), mended.get(place)
        pairs = [pair for pair in zip(tensors_in(old), tensors_in(new)) if pair[0].dtype is not pair[1].dtype]
        if not is_tensor(new) and type(new) not in (list, tuple) and old is not new:  # A number, or a dtype.
            pairs = [(old, new)]
        casts += [
            Cast(*pair, place if isinstance(place, str) else names.get(place, "operand"), repair) for pair in pairs
        ]
    return casts


def is_strict() -> bool:
    return registry.current_settings().mode == "strict"


def refuse(fault: Fault) -> NoReturn:
    raise StrictModeError(f"{events.PREFIX} {fault.describe('DTYPE_AUTOFIX=strict refuses to repair')}")


def announce(patch: str, repair: Repair) -> None:
    """For a repair that no plan holds."""
    _publish(Fault(patch, stack.users_site(), repair))


def announce_later(patch: str, repair: Repair, call: Call, mended: Call) -> Callable[[], None]:
    """For a repair that shows only after its call has returned. The result announces it."""
    return functools.partial(_publish, build_fault(patch, repair, Plan(call=mended), call))


def _publish(fault: Fault) -> None:
    if is_strict():
        refuse(fault)
    events.publish(fault)


def warn_of(patch: str, diagnostic: Diagnostic, may_be_meant: bool = False) -> None:
    """For a fault that raises nothing and is not repaired. Strict mode refuses it, unless it may be meant."""
    fault = Fault(patch, stack.users_site(), diagnostic)
    if is_strict() and not may_be_meant:
        refuse(fault)
    events.publish(fault)
