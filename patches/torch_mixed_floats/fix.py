"""Promotes mixed floats. lerp, which is how moving averages are kept, needs more care than the other operators."""

from __future__ import annotations

from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from dtype_autofix.authoring import (
    Call,
    Change,
    Decline,
    Plan,
    Repair,
    casting,
    has_release,
    on_refusal,
    operands,
    promotion,
    spellings,
)

_WOULD_NOT_MOVE = (
    "an average in the narrower dtype would round small updates away.",
    "keep the average in float32 from where it is made. For one large step, write w.copy_(w.float().lerp(z, weight)). "
    "In place, on w.float(), lerp would change only a copy.",
)
# Those that are neither layers, products nor indexed writes.
_OPERATORS = """
    grid_sampler grid_sampler_2d grid_sampler_3d cdist quantile nanquantile histogram histogramdd
    allclose isclose heaviside complex polar meshgrid cartesian_prod stft istft
    cholesky_solve lu_solve triangular_solve ormqr orgqr
    linalg.solve linalg.solve_ex linalg.solve_triangular linalg.lu_solve linalg.ldl_solve
    linalg.tensorsolve linalg.householder_product linalg.pinv linalg.matrix_rank
"""
_LERPS_OF_LISTS = dict.fromkeys(["_foreach_lerp", "_foreach_lerp_"], "self tensors1 weight")
_GROUPING = {"optim.swa_utils._group_tensors_by_device_and_dtype": ""}


def changes(module: ModuleType) -> list[Change]:
    return [
        on_refusal(torch, spellings(torch, _OPERATORS), _promote),
        on_refusal(torch, spellings(torch, "lerp"), _promote_lerp, will_refuse=_lerp_will_refuse),
        on_refusal(torch, {"linalg.lstsq": "input b rcond"}, _promote_least_squares),
        on_refusal(torch, _LERPS_OF_LISTS, _promote_each_lerp, will_refuse=_a_lerp_will_refuse),
        on_refusal(torch, _GROUPING if has_release("torch", ">=2.1") else {}, _widen_averaged_weights),
    ]


def _promote(call: Call) -> Plan | None:
    return promotion.plan("an operand", call)


def _promote_least_squares(call: Call) -> Plan | None:
    """The default cut-off for the rank follows the dtype. float64's would take float32's rounding for signal."""
    plan, matrix = _promote(call), call.get("input")
    if not (plan and plan.replayed_casts) or call.get("rcond") is not None or matrix is None or matrix.dim() < 2:
        return plan
    mended = call.with_casts(plan.replayed_casts)
    if matrix.dtype is torch.float64 or mended.get("input").dtype is not torch.float64:
        return plan
    rcond = torch.finfo(torch.float32).eps * max(matrix.shape[-2:])
    then = "Also pass rcond=torch.finfo(torch.float32).eps * max(A.shape[-2:])."
    return Plan([plan.repairs[0]._replace(then=then)], call=mended.replace(rcond=rcond))


def _promote_lerp(call: Call) -> Plan | None:
    floats = operands.floats_of(call)
    if floats and operands.is_in_place(call) and casting.is_float(average := operands.first_of(call)):
        _require_room_for(average, floats)
    return promotion.plan("an operand of lerp", call)


def _require_room_for(average: Tensor, others: list[Tensor]) -> None:
    if any(casting.loses_precision(each.dtype, average.dtype) for each in others):
        raise Decline(*_WOULD_NOT_MOVE)


def _widen_averaged_weights(call: Call) -> Plan | None:
    """AveragedModel groups its tensors and the model's by dtype. Only on the CPU does that let a mix through."""
    averages, weights = call.args[0]
    pairs = [pair for pair in zip(averages, weights) if pair[0].dtype is not pair[1].dtype]
    if not pairs or not all(casting.is_float(each) for pair in pairs for each in pair):
        return None
    for average, weight in pairs:
        _require_room_for(average, [weight])
    by_hand = "pass update_parameters a copy of the model in the average's dtype, such as copy.deepcopy(model).float()."
    repair = Repair("the weights that are averaged", pairs[0][1].dtype, pairs[0][0].dtype, by_hand=by_hand)
    widened = [weight.to(average.dtype) for average, weight in zip(averages, weights)]
    return Plan([repair], call=call.replace({0: [averages, widened]}))


def _lerp_will_refuse(call: Call) -> bool:
    return call.tracer == "shards" and _is_mixed(*operands.floats_of(call))


def _a_lerp_will_refuse(call: Call) -> bool:
    lists = [each for each in operands.by_place(call).values() if isinstance(each, (list, tuple))]
    return call.tracer == "shards" and any(map(_is_mixed, *lists))


def _is_mixed(start: Any = None, end: Any = None, weight: Any = None, *_: Any) -> bool:
    """Later releases promote a weight that is a scalar."""
    others = [end, weight] if isinstance(weight, Tensor) and weight.dim() else [end]
    return any(isinstance(each, Tensor) and each.dtype is not start.dtype for each in others)


def _promote_each_lerp(call: Call) -> Plan | None:
    starts, ends = call.get("self"), call.get("tensors1")
    weights = call.get("weights") if call.get("weight") is None else call.get("weight")
    if not operands.floats_of(call) or not isinstance(ends, (list, tuple)):
        return None
    is_listed, in_place = isinstance(weights, (list, tuple)), operands.is_in_place(call)
    if len(starts) != len(ends) or (is_listed and len(weights) != len(ends)):
        return None
    rows = list(zip(starts, ends, weights if is_listed else [weights] * len(ends)))
    if in_place:
        if call.tracer == "shards" and call.error is not None:  # Some tensors have changed, and no rank knows which.
            return None
        if torch.is_grad_enabled() and any(each.requires_grad for each in operands.floats_of(call)):
            raise Decline("the refused call has changed some of the tensors, and autograd has no record of that.")
        # torch goes through the list in order, so those before the first that it refuses have been updated already.
        done = 0 if call.tracer else next((index for index, row in enumerate(rows) if _is_refused(row)), len(rows))
        updated, rows = starts[:done], rows[done:]
    plans = [_promote_lerp(Call(Tensor.lerp_ if in_place else Tensor.lerp, row, {})) for row in rows]
    if not any(plans) or (in_place and not call.tracer and plans[0] is None):
        return None
    mended = [_mended(row, plan) for row, plan in zip(rows, plans)]
    columns = [list(column) for column in zip(*mended)]
    repairs = list(dict.fromkeys(plan.repairs[0] for plan in plans if plan))
    retry = Call(call.function, (*columns[:2], columns[2] if is_listed else weights), {}, call.tracer)
    if not in_place:
        return Plan(repairs, call=retry)

    def finish(result: Any) -> Any:
        _count_as_changed(updated)
        return result and starts

    return Plan(repairs, call=retry, finish=finish)


def _mended(row: tuple[Any, ...], plan: Plan | None) -> list[Any]:
    steps = plan.replayed_casts if plan and plan.replayed_casts else {}
    return [steps[place](value) if place in steps else value for place, value in enumerate(row)]


def _is_refused(row: tuple[Any, ...]) -> bool:
    try:
        return torch.ops.aten.lerp(*row).shape != row[0].shape
    except RuntimeError:
        return True


def _count_as_changed(tensors: list[Tensor]) -> None:
    """The refused call did not get as far as telling autograd."""
    with torch.no_grad():
        for tensor in tensors:
            tensor.copy_(tensor)
