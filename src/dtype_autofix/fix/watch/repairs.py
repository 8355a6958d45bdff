"""Records each repair: its edits at the call, and the values that would have to change for it not to be needed."""

from __future__ import annotations

import json
import os
from typing import Any

import torch
from torch import Tensor

from dtype_autofix.core.events import Fault, Repair, dtype_name
from dtype_autofix.core.tensors import base_of, is_tensor
from dtype_autofix.edits import arguments, casts, refused_call, wording
from dtype_autofix.edits.casts import Cast
from dtype_autofix.edits.scope import Scope
from dtype_autofix.fix.watch import flow, offers, places, records, steps, trials
from dtype_autofix.fix.watch.flow import Offer
from dtype_autofix.fix.watch.steps import Step
from dtype_autofix.intercept.guard import DeliberateError
from dtype_autofix.numerics import casting
from dtype_autofix.source import handlers, layers, stack
from dtype_autofix.source.handler_bodies import Raised

_names: dict[Fault, set[str]] = {}
"""A repair counts once it is announced. That of a loss may wait for a backward which never comes."""
_targets: dict[tuple[Any, ...], Any] = {}


def on_repair(fault: Fault, changed: list[Cast]) -> None:
    if trials.is_running():
        raise DeliberateError("a trial is not repaired")
    if fault in _names and torch._C._current_autograd_node() is not None:  # A checkpoint repeats its forward.
        return
    step, repair = steps.current(), fault.what
    assert isinstance(repair, Repair)
    place = step.place if step else places.here("")[0]
    name = json.dumps([*place, fault.patch, repair.subject, dtype_name(repair.found), dtype_name(repair.used)])
    _names.setdefault(fault, set()).add(name)
    records.count(name)
    with torch._C.DisableTorchFunction():
        users = [frame.f_lasti for frame in stack.frames() if stack.is_users(frame)]
        if (key := (name, *users[:2])) not in _targets:
            _targets[key] = _record_edits(name, repair, changed)
        if step:
            _record_operands(name, step, changed, _targets[key])
        else:
            records.write("operands", fault=name, values=[None], positions=[], dtype=None, are_strays=False)


def on_announcement(fault: Fault) -> None:
    plain, is_a_repair = Fault(*fault[:3]), isinstance(fault.what, Repair)
    unnamed = json.dumps([os.path.abspath(fault.site.file), fault.site.line, "", "", 0, fault.patch])
    if is_a_repair:
        fault = fault._replace(what=fault.without_detail.what)
    for name in _names.get(plain) or [unnamed]:
        text = fault.describe("repairs") if is_a_repair else f"{fault.heading}: {fault.what.subject}."
        records.write("fault" if is_a_repair else "warning", name=name, text=text)


def _record_edits(name: str, repair: Repair, changed: list[Cast]) -> Any:
    """The result is the dtype that a plain cast of the operands would give them, if that is all that they need."""
    if not changed or not wording.can_be_written(repair) or _a_test_wants_the_error():
        return None
    for is_relative in False, True:
        if correction := refused_call.find(changed, is_relative):
            edits = [edit._replace(file=os.path.abspath(edit.file)) for edit in correction.edits]
            records.write(
                "edits", fault=name, edits=edits, is_relative=is_relative, is_early=not correction.is_the_repair
            )
    running = [*map(layers.layer_of, layers.calls()), layers.outermost_model()]
    records.write("models", fault=name, classes=sorted({type(layer).__name__ for layer in running}))
    targets = set(map(_plain_target, changed))
    return targets.pop() if repair.is_a_mismatch and len(targets) == 1 else None


def _a_test_wants_the_error() -> bool:
    """A patch that was asked for by name repairs under `pytest.raises` too, but the test must not be edited."""
    expected = handlers.find(Raised.of(RuntimeError, TypeError, ValueError), is_an_operator=False)
    return expected is not None and expected.is_of_a_test


def _plain_target(cast: Cast) -> Any:
    template = cast.template() if is_tensor(cast.old) and cast.is_done_by_its_template() else ""
    return next((dtype for dtype in (torch.bool, cast.dtype) if template == casts.plain(dtype)), None)


def _record_operands(name: str, step: Step, changed: list[Cast], target: Any) -> None:
    step.cures = step.cures or {}
    are_strays = target is not None and _widens_the_model(changed, target)
    if are_strays:
        odd, target = [each for each in step.tensors if each.dtype is target], changed[0].old.dtype
        step.strays += odd
        for tensor in filter(flow.is_followed, odd):
            _make_a_value_of_the_argument(step, tensor, target)
    else:
        odd = [tensor for cast in changed if is_tensor(cast.old) for tensor in _given_as(step, cast.old)]
    values = [step.values[id(tensor)] for tensor in odd]
    step.cures.update((value, target) for value in values if value and target)
    positions = [index for index, tensor in enumerate(step.tensors) if any(tensor is each for each in odd)]
    names = [value and value.name for value in values] or [None]
    records.write("operands", fault=name, values=names, positions=positions, dtype=target, are_strays=are_strays)


def _widens_the_model(changed: list[Cast], target: torch.dtype) -> bool:
    """Then the wider operand is the odd one, and the model's dtype is the one that was meant."""
    narrower = {cast.old.dtype for cast in changed}
    if len(narrower) > 1 or not casting.loses_precision(target, narrower.pop()):
        return False
    if changed[0].repair.subject.startswith(("a layer's", "the source")):  # There the wider one is the model's.
        return False
    return target is torch.float64 or any(isinstance(base_of(cast.old), torch.nn.Parameter) for cast in changed)


def _given_as(step: Step, operand: Tensor) -> list[Tensor]:
    """A function that is written in Python may have reshaped what it was given."""
    alike = [each for each in step.tensors if each.dtype is operand.dtype]
    return [each for each in alike if each is operand] or [each for each in alike if flow.is_followed(each)]


def _make_a_value_of_the_argument(step: Step, tensor: Tensor, target: torch.dtype) -> None:
    """So a stray whose origin is out of sight can be narrowed at this call."""

    def make_offers() -> list[Offer]:
        _, user = places.here(step.name)
        scope, callee = Scope(user), stack.callee_of(user)
        given = arguments.of_the_callee(scope, callee) if callee and not step.place.library else []
        written = [each for each in given if each.value is tensor and each.node]
        return list(offers.for_an_argument(scope, written[0], halves=[target])) if len(written) == 1 else []

    slot = f"argument {[id(each) for each in step.tensors].index(id(tensor))}"
    earlier = step.values[id(tensor)]
    step.values[id(tensor)] = flow.made(step.place, slot, tensor.dtype, [earlier], make_offers)
