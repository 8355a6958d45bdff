"""Gives a loss its labels and weights in dtypes that it accepts. Its function and its module call the same builtin."""

from __future__ import annotations

from types import ModuleType

import torch
from torch import Tensor

from dtype_autofix.authoring import Call, Change, Plan, Repair, casting, dynamo, ids, narrowing, on_refusal, shards

from . import backward, targets

_OPERANDS = ("input", "target", "weight", "pos_weight")
_BOOL_L1 = ("l1_loss", torch.bool)
_NEED_FLOAT_TARGETS = ("cross_entropy_loss", "binary_cross_entropy", "binary_cross_entropy_with_logits", "kl_div")
_LOSSES = {
    "_C._nn.cross_entropy_loss": "input target weight reduction ignore_index",
    "_C._nn.nll_loss_nd": "input target weight reduction ignore_index",
    "_C._nn.multi_margin_loss": "input target p margin weight",
    "_C._nn.binary_cross_entropy": "input target weight",
    "binary_cross_entropy_with_logits": "input target weight pos_weight",
    "_C._nn.mse_loss": "input target",
    "_C._nn.l1_loss": "input target",
    "_C._nn.smooth_l1_loss": "input target",
    "_C._nn.huber_loss": "input target",
    "_C._nn.soft_margin_loss": "input target",
    "_C._nn.multilabel_margin_loss": "input target",
    "kl_div": "input target reduction",
}


def changes(module: ModuleType) -> list[Change]:
    return [
        # Only as much is cast as a person would cast: where mended integers are enough, half logits stay half.
        on_refusal(torch, _LOSSES, _mend_floats, will_refuse=_floats_will_be_refused, is_an_operator=False),
        on_refusal(torch, _LOSSES, _mend_integers, will_refuse=_integers_will_be_refused, is_an_operator=False),
        # This one has no builtin, and its `1 - target` refuses bool.
        on_refusal(torch.nn.functional, "multilabel_soft_margin_loss", _mend_multi_label_target, is_an_operator=False),
        *backward.changes(),
    ]


def _operands(call: Call) -> dict[str, Tensor]:
    """Empty for a call that is not this patch's business."""
    operands = {name: value for name in _OPERANDS if (value := call.get(name)) is not None}
    is_castable = "target" in operands and all(map(casting.is_castable, operands.values()))
    return operands if is_castable and casting.is_float(call.get("input")) else {}


def _quantities(call: Call) -> dict[str, Tensor]:
    operands = _operands(call)
    if operands and targets.are_class_ids(call):
        del operands["target"]
    return operands


def _real_dtype(call: Call) -> torch.dtype:
    return torch.promote_types(call.get("input").dtype, torch.float32)


def _mend_floats(call: Call) -> Plan | None:
    operands = _quantities(call)
    # With one float dtype throughout, the fault is a missing kernel.
    if not all(map(casting.is_float, operands.values())) or len({each.dtype for each in operands.values()}) < 2:
        return None
    targets.require_the_right_order(call)
    dtype = _real_dtype(call)
    odd = {name: operand for name, operand in operands.items() if operand.dtype is not dtype}
    repairs = [casting.repair_of(f"a loss's {name}", operand.dtype, dtype) for name, operand in odd.items()]
    return Plan(repairs, replayed_casts=dict.fromkeys(odd, narrowing.to(dtype, call)))


def _mend_integers(call: Call) -> Plan | None:
    repairs, mended = [], {}
    if casting.is_castable(call.get("input")) and call.get("input").dtype not in casting.FLOATS:
        targets.require_the_right_order(call)
    for name, operand in _operands(call).items():
        if operand.dtype not in (*casting.IDS, torch.bool):
            continue
        if name == "target" and targets.are_class_ids(call):
            dtype, value = torch.int64, targets.class_ids(call)
        else:
            dtype, value = _real_dtype(call), targets.checked(call) if name == "target" else None
        if operand.dtype is not dtype:
            targets.require_the_right_order(call)
            ids.require_room(operand.dtype, targets.number_of_classes(call) if dtype is torch.int64 else None)
            lossy = value is None and casting.rounds_integers(operand, dtype)
            repairs.append(Repair(f"a loss's {name}", operand.dtype, dtype, lossy))
            value = operand if value is None else value
            mended[name] = targets.as_quantities(call, value, dtype) if lossy else value.to(dtype)
    return Plan(repairs, call=call.replace(**mended)) if mended else None


def _is_parallel(call: Call) -> bool:
    """Inside `loss_parallel()`, DTensor has an nll_loss of its own. It promotes floats, and indexes by the labels."""
    handlers = call.get("input")._op_dispatcher._custom_op_handlers if shards.is_sharded(call.get("input")) else ()
    return torch.ops.aten.nll_loss_forward.default in handlers and call.get("ignore_index") is not None


def _floats_will_be_refused(call: Call) -> bool:
    if not _operands(call) or not dynamo.keeps_torchs_kernels() or _is_parallel(call):
        return False
    is_binary = call.function.__name__ == "binary_cross_entropy"
    other = call.get("target" if is_binary else "weight")
    wants_one_dtype = is_binary or targets.are_class_ids(call)
    return wants_one_dtype and other is not None and casting.is_sure_to_be_refused(call.get("input"), other)


def _integers_will_be_refused(call: Call) -> bool:
    if not _operands(call) or not dynamo.keeps_torchs_kernels():
        return False
    loss, target, weight = call.function.__name__, call.get("target"), call.get("weight")
    if not targets.are_class_ids(call):
        return not target.is_floating_point() if loss in _NEED_FLOAT_TARGETS else (loss, target.dtype) == _BOOL_L1
    if _is_parallel(call):
        return target.dtype not in (torch.int64, torch.int32)
    takes_bytes = target.dim() < 2 and "margin" not in loss
    has_integer_weight = weight is not None and not weight.is_floating_point()
    return has_integer_weight or target.dtype not in (torch.int64, torch.uint8 if takes_bytes else None)


def _mend_multi_label_target(call: Call) -> Plan | None:
    target = call.get("target")
    if not casting.is_castable(target) or target.dtype is not torch.bool:
        return None
    return Plan([Repair("a loss's target", torch.bool, torch.float32)], call=call.replace(target=target.float()))
