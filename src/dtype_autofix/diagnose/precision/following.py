"""Follows one call of an operator with the shadows."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor

from dtype_autofix.core.tensors import tensors_in
from dtype_autofix.diagnose import findings, operators, tags
from dtype_autofix.diagnose.precision import drift, history, ledger, replay, twins, updates, zeros
from dtype_autofix.diagnose.precision.operands import Operands

_CHOOSING = frozenset(["round", "floor", "ceil", "trunc", "sign", "floor_divide", "heaviside", "histc"])
"""Their results are choices, like integers and booleans. The shadows take those as the program has made them."""
_WITHOUT_VALUES = frozenset(["set", "resize", "resize_as", "view", "lift_fresh", "record_stream"])


def prepare(operator: operators.Operator, args: Any, kwargs: Any) -> Callable[[Any], None] | None:
    """Before the operator runs. What this returns is then given its result."""
    if operator.is_an_in_place_view or operator.name in _WITHOUT_VALUES or "empty" in operator.name:
        return None
    if updates.is_in_a_step():
        written = [operator.by_name(args, kwargs).get(name) for name in operator.written]
        return functools.partial(_restart, list(filter(operators.is_readable, tensors_in(written))))
    operands = Operands(operator, args, kwargs)
    updates.note_weights(operands.tensors)
    if operator.name == "local_scalar_dense":
        ledger.read(operands.tensors, "item()")
        return None
    if gradients := updates.gradients_applied_by(operands):
        ledger.gather_gradients(gradients, "the gradients")
    is_a_choice = operator.name in _CHOOSING or operands.by_name.get("rounding_mode")
    if gradients or is_a_choice or updates.writes_a_weight(operands):
        return functools.partial(_restart, operands.written)
    if not (operands.are_readable and replay.is_possible(operands)):
        return functools.partial(_give_up, operands)
    if _needs_shadows(operands, operands.targets):
        operands.give_twins_to_targets()
    return functools.partial(_follow, operands)


def _needs_shadows(operands: Operands, results: list[Tensor]) -> bool:
    return any(twins.can_have_one(each) and (operands.twins or each.dtype in twins.WIDER) for each in results)


def _restart(written: list[Tensor], result: Any) -> None:
    for tensor in written:
        twins.restart(tensor)


def _give_up(operands: Operands, result: Any) -> None:
    """Random numbers are the program's choice, so only an operator that also hands values on leaves a gap."""
    _restart(operands.written, result)
    is_sampling = operands.operator.is_random and not any("dropout" in name for name in operands.by_name)
    has_floats = any(each.is_floating_point() for each in tensors_in([result, operands.written]))
    if operands.twins and has_floats and not is_sampling:
        findings.cannot_watch(f"the precision of {operands.operator.function.name().removeprefix('aten::')}")


def _follow(operands: Operands, result: Any) -> None:
    results = list(tensors_in(result))
    if not all(map(operators.is_readable, results)):
        return _give_up(operands, result)
    if not _needs_shadows(operands, [*results, *operands.targets]):
        return _restart(operands.written, result)
    if operands.targets:
        operands.give_twins_to_targets()  # `out` may have been resized.
    shadows = replay.run(operands, result, operands.shadow_of)
    if shadows is None:
        return _give_up(operands, result)
    for position, target in enumerate(operands.targets):
        _measure(operands, target, twin := operands.twins[id(target)], operands.row_for(position))
        twin.note_write(target)
    old_storages = set(map(tags.address_of, operands.tensors))
    for position, (tensor, shadow) in enumerate(zip(replay.listed(result), shadows)):
        is_new = (
            isinstance(tensor, Tensor) and twins.can_have_one(tensor) and tags.address_of(tensor) not in old_storages
        )
        if is_new and shadow is not None and shadow.shape == tensor.shape:
            twin = twins.from_result(tensor, shadow)
            _measure(operands, tensor, twin, operands.row_for(position))
            if twin.history and zeros.is_only_rounding(operands, result, position, twin):
                twin.history = twin.history._replace(is_zero=True)
    return None


def _measure(operands: Operands, tensor: Tensor, twin: twins.Twin, sources: list[Tensor]) -> None:
    """Gives the twin its history, or drops it if it has nothing but the tensor's own values."""
    real, shadow = twins.as_real(tensor), twins.as_real(twin.shadow_of(tensor))
    measured, is_whole, histories = drift.settle(real, shadow), twins.is_whole(tensor), operands.histories_of(sources)
    if is_whole and not measured.error and not (histories and measured.size) and shadow.equal(real.to(shadow.dtype)):
        twins.drop(tensor)
        return
    name = operands.operator.name
    is_a_move = name in operators.CASTS and sources[-1:] and sources[-1].dtype is tensor.dtype
    new = history.of_result("clone" if is_a_move else name, real.dtype, measured, histories)
    if is_whole or twin.history is None or twin.history.severity <= new.severity:
        twin.history = new
