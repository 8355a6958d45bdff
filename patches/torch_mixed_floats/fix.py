"""Promotes mixed floats. lerp, which is how moving averages are kept, needs more care than the other operators."""

from __future__ import annotations

from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from dtype_autofix.authoring import Call, Change, Decline, Plan, casting, on_refusal, operands, promotion, spellings

_WOULD_NOT_MOVE = "an average in the narrower dtype would round small updates away. Keep the average in float32."
# Those that are neither layers, products nor indexed writes.
_OPERATORS = """
    grid_sampler grid_sampler_2d grid_sampler_3d cdist quantile nanquantile histogram histogramdd
    allclose isclose heaviside complex polar meshgrid cartesian_prod stft istft
    cholesky_solve lu_solve triangular_solve ormqr orgqr
    linalg.solve linalg.solve_ex linalg.solve_triangular linalg.lu_solve linalg.ldl_solve
    linalg.tensorsolve linalg.householder_product linalg.pinv linalg.matrix_rank
"""
_LERPS_OF_LISTS = dict.fromkeys(["_foreach_lerp", "_foreach_lerp_"], "self tensors1 weight")


def changes(module: ModuleType) -> list[Change]:
    return [
        on_refusal(torch, spellings(torch, _OPERATORS), _promote),
        on_refusal(torch, spellings(torch, "lerp"), _promote_lerp, will_refuse=_lerp_will_refuse),
        on_refusal(torch, {"linalg.lstsq": "input b rcond"}, _promote_least_squares),
        on_refusal(torch, _LERPS_OF_LISTS, _promote_each_lerp, will_refuse=_a_lerp_will_refuse),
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
    try:
        plan = promotion.plan("an operand of lerp", call)
    except Decline:
        if not operands.is_in_place(call) or operands.first_of(call).dtype not in casting.HALVES:
            raise
        raise Decline(_WOULD_NOT_MOVE) from None
    if plan and plan.repairs[0].lossy:
        raise Decline(_WOULD_NOT_MOVE)
    return plan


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
