"""Makes the events for a plan's repairs. Their particulars take time to work out, so each line's are kept."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from dtype_autofix.core import callsites
from dtype_autofix.core.events import Fault, Repair
from dtype_autofix.intercept import late
from dtype_autofix.intercept.calls import Call, Plan, Rule
from dtype_autofix.intercept.guard import FAILED, guarded

operand_subscribers: list[Callable[[Fault, Any], None]] = []
"""These are given each fault with the operand that was wrong, once for each line."""
_with_particulars: dict[Fault, Fault] = {}


def of(plan: Plan, rule: Rule, call: Call) -> list[Fault]:
    if not plan.repairs:
        return []
    site, faults = callsites.innermost(), []
    for repair in plan.repairs:
        fault = Fault(rule.patch, site, repair)
        # While a graph is traced, the stack is the compiler's and not the program's.
        if not repair.detail and call.tracer != "graph" and "torch.nn" in sys.modules:
            if fault not in _with_particulars:
                found = guarded("the wording of a notice", _work_out, fault, repair, call, plan.call)
                _with_particulars[fault] = fault if found is FAILED else found
            fault = _with_particulars[fault]
        faults.append(fault)
    return faults


def _work_out(fault: Fault, repair: Repair, call: Call, mended: Call | None) -> Fault:
    particulars = late.module("dtype_autofix.intercept.particulars")
    casts = particulars.casts_between(call, mended, repair.cast)
    fault = particulars.added_to(fault, casts)
    for subscriber in operand_subscribers:
        for cast in casts:
            subscriber(fault, cast.tensor)
    return fault
