"""Makes a value of each argument and each result of a layer that the user's code calls, since an edit can go there."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from dtype_autofix.edits import arguments
from dtype_autofix.edits.scope import Scope
from dtype_autofix.fix.watch import flow, offers, places, steps
from dtype_autofix.fix.watch.flow import Offer, Value
from dtype_autofix.intercept.calls import Call, Plan

_NAME = "__call__"


def follow(call: Call) -> Plan | None:
    place, _ = places.here(_NAME)
    if place.library or not steps.may_begin():
        return None
    earlier: dict[int, tuple[Tensor, Value | None, Value]] = {}
    with torch._C.DisableTorchFunction():
        given = [(slot, each) for slot, each in (*enumerate(call.args), *call.kwargs.items()) if flow.is_followed(each)]
        for slot, tensor in given:
            if id(tensor) not in earlier:
                make_offers = functools.partial(_offers_for, call, tensor, [each for _, each in given])
                value = flow.made(place, f"argument {slot}", tensor.dtype, [flow.of(tensor)], make_offers)
                value.is_an_alias = True
                earlier[id(tensor)] = tensor, flow.of(tensor), value
                flow.tag(tensor, value)
    return Plan(
        cleanup=functools.partial(_leave, list(earlier.values())),
        finish=functools.partial(_follow_result, place, call, set(earlier)),
    )


def _offers_for(call: Call, tensor: Tensor, given: list[Tensor]) -> list[Offer]:
    """One edit cannot cast a tensor that is passed twice."""
    scope = Scope(places.here(_NAME)[1])
    written = [each for each in arguments.of_a_call(scope, _NAME, call.args, call.kwargs) if each.value is tensor]
    if len(written) != 1 or written[0].node is None or sum(each is tensor for each in given) > 1:
        return []
    return list(offers.for_an_argument(scope, written[0], call.args[0]))


def _leave(earlier: list[tuple[Tensor, Value | None, Value]]) -> None:
    with torch._C.DisableTorchFunction():
        for tensor, outside, inside in earlier:
            if flow.of(tensor) is inside:
                flow.tag(tensor, outside)


def _follow_result(place: places.Place, call: Call, given: set[int], result: Any) -> Any:
    def make_offers() -> list[Offer]:
        scope = Scope(places.here(_NAME)[1])
        is_written = arguments.is_a_call_of(scope, _NAME, call.args)
        return list(offers.for_a_result(scope, _NAME, result.dtype)) if is_written else []

    with torch._C.DisableTorchFunction():
        if flow.is_followed(result) and id(result) not in given:
            flow.tag(result, flow.made(place, "result", result.dtype, [flow.of(result)], make_offers))
    return result
