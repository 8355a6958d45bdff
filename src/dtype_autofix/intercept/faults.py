"""Publishes a patch's repairs and warnings as events, or refuses them in strict mode."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

from dtype_autofix.core import events, registry
from dtype_autofix.core.callsites import CallSite
from dtype_autofix.core.events import Concern, Fault, Repair
from dtype_autofix.core.public import StrictModeError
from dtype_autofix.core.tensors import is_layer, tensors_in
from dtype_autofix.edits import wording
from dtype_autofix.edits.casts import Cast, code_for
from dtype_autofix.intercept.calls import Call, Plan, Rule
from dtype_autofix.intercept.guard import FAILED, guarded
from dtype_autofix.source import stack

operand_subscribers: list[Callable[[Fault, Any], None]] = []
"""These are given each fault with the operand that was wrong, once for each line."""
_worded: dict[Fault, Fault] = {}
"""Finding a fault's layer and its fix takes time, so each line's are kept."""


def build_faults(plan: Plan, rule: Rule, call: Call) -> list[Fault]:
    if not plan.repairs:
        return []
    site, faults = stack.users_site(), []
    for repair in plan.repairs:
        fault = Fault(rule.patch, site, repair)
        # While a graph is traced, the stack is the compiler's and not the program's.
        if not repair.detail and call.tracer != "graph":
            if fault not in _worded:
                worded = guarded("the wording of a notice", _word, fault, repair, call, plan.call)
                _worded[fault] = fault if worded is FAILED else worded
            fault = _worded[fault]
        faults.append(fault)
    return faults


def _word(fault: Fault, repair: Repair, call: Call, mended: Call | None) -> Fault:
    casts = _casts_between(call, mended, repair.cast)
    fault = wording.with_layer_and_edit(fault, casts)
    for subscriber in operand_subscribers:
        for cast in casts:
            subscriber(fault, cast.tensor)
    return fault


def _casts_between(call: Call, mended: Call | None, how: str) -> list[Cast]:
    if mended is None or mended.function is not call.function or any(map(is_layer, call.args[:1])):
        return []
    places: list[Any] = [*range(min(len(call.args), len(mended.args))), *call.kwargs]
    names = dict(enumerate(call.names))
    return [
        Cast(old, place if isinstance(place, str) else names.get(place, "operand"), how or code_for(new.dtype))
        for place in places
        for old, new in zip(tensors_in(call.get(place)), tensors_in(mended.get(place)))
        if old.dtype is not new.dtype
    ]


def is_strict() -> bool:
    return registry.current_settings().mode == "strict"


def refuse(fault: Fault) -> NoReturn:
    raise StrictModeError(f"{events.PREFIX} {fault.describe('DTYPE_AUTOFIX=strict refuses to repair')}")


def announce(patch: str, repair: Repair, site: CallSite | None = None) -> None:
    """For a repair that shows only after its call has returned. Any other goes into its rule's plan."""
    if is_strict():
        refuse(Fault(patch, stack.users_site(), repair))
    events.publish(Fault(patch, site or stack.users_site(), repair))


def warn_of(patch: str, concern: Concern, may_be_meant: bool = False) -> None:
    """For a fault that raises nothing and is not repaired. Strict mode refuses it, unless it may be meant."""
    fault = Fault(patch, stack.users_site(), concern)
    if is_strict() and not may_be_meant:
        refuse(fault)
    events.publish(fault)
