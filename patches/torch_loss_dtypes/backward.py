"""Losses that take their dtypes in forward, and refuse them in backward.

A program that never calls backward meets no fault. So the loss keeps its value and dtype, only its gradient comes from
the operands in one dtype, and the repair is announced when that gradient is computed.
"""

from __future__ import annotations

import contextlib
import functools
from typing import Any

import torch

from dtype_autofix.authoring import (
    Call,
    Change,
    Decline,
    Diagnostic,
    Function,
    Plan,
    Repair,
    after,
    announce_later,
    casting,
    dynamo,
    fallbacks,
    has_release,
    shards,
    values,
    warn_of,
)

from . import PATCH, targets

_REFUSE_MIXED_ON = {"_C._nn.mse_loss": "<2.12", "_C._nn.huber_loss": "<2.16"}
_REFUSE_FLOAT16_ON = {"_C._nn.mse_loss": "<2.6", "_C._nn.smooth_l1_loss": "<2.10"}


def changes() -> list[Change]:
    mixed, float16 = (
        {path: "input target" for path, releases in losses.items() if has_release("torch", releases)}
        for losses in (_REFUSE_MIXED_ON, _REFUSE_FLOAT16_ON)
    )
    return [
        after(torch, mixed, _mend_mixed, when=_are_mixed),
        after(torch, float16, _mend_float16, when=casting.is_float16_on_the_cpu),
        after(torch, {"_C._nn.soft_margin_loss": "input target"}, _mend_mixed, when=_has_bool_target),
    ]


def _are_mixed(input: Any = None, target: Any = None, *_: Any, **__: Any) -> bool:
    return (
        isinstance(input, torch.Tensor)
        and isinstance(target, torch.Tensor)
        and input.dtype is not target.dtype
        and (input.requires_grad or target.requires_grad)
    )


def _has_bool_target(input: Any = None, target: Any = None, *_: Any, **__: Any) -> bool:
    return _are_mixed(input, target) and target.dtype is torch.bool


def _mend_mixed(call: Call) -> Plan | None:
    return _give_a_gradient(call) if casting.is_sure_to_be_refused(call.get("input"), call.get("target")) else None


def _mend_float16(call: Call) -> Plan | None:
    return _give_a_gradient(call) if call.result.dtype is call.get("target").dtype is torch.float16 else None


def _give_a_gradient(call: Call) -> Plan | None:
    input, target, loss = call.get("input"), call.get("target"), call.result
    if not (casting.is_float(input) and casting.is_castable(target) and loss.requires_grad):
        return None
    if not dynamo.keeps_torchs_kernels() or not _is_computed_without_collectives(input, target):
        return None
    try:
        target = _checked_target(call)
    except Decline as reason:
        _explain_in_backward(call, str(reason))
        return None
    dtype = torch.promote_types(torch.promote_types(input.dtype, target.dtype), torch.float32)
    mended = call.replace(input=input.to(dtype), target=target.to(dtype)).run().to(loss.dtype, copy=True)
    mended.detach().copy_(loss.detach())
    name, odd = ("input", input) if target.dtype is dtype else ("target", target)
    repair = Repair(f"a loss's {name}", odd.dtype, dtype, casting.rounds_integers(odd, dtype))
    if call.tracer in ("graph", "jit") and dynamo.backend() is None:
        # The graph will be run without this package's hook.
        return Plan([repair], finish=lambda _: mended)
    # By hand, a float64 target takes the prediction's dtype, as it does where the forward is refused.
    real = torch.promote_types(input.dtype, torch.float32)
    by_hand = call.replace(input=input.detach().to(real), target=target.detach().to(real))
    # Not a hook on the tensor, of which torch.save would warn.
    announce = announce_later(PATCH.id, repair, call, by_hand)
    mended.grad_fn.register_prehook(functools.partial(_announce_unless_expected, announce, loss.grad_fn))
    # On a device, backward has a thread of its own, where the program's handlers cannot be seen.
    return Plan(finish=lambda _: mended, averts=() if input.is_cpu else (RuntimeError,))


def _announce_unless_expected(announce: Function, stock_backward: Function, gradients: tuple[Any, ...]) -> None:
    if fallbacks.is_expected(PATCH.id, RuntimeError):
        stock_backward(*gradients)  # This raises torch's own error.
    announce()


def _is_computed_without_collectives(input: torch.Tensor, target: torch.Tensor) -> bool:
    """The loss is computed a second time."""
    placements = [each.placements if shards.is_sharded(each) else None for each in (input, target)]
    return placements[0] == placements[1] and not shards.is_partial(input)


def _checked_target(call: Call) -> torch.Tensor:
    target = call.get("target")
    if target.is_floating_point():
        return target
    with contextlib.nullcontext() if call.tracer in ("graph", "jit") else values.unobserved():
        checked = targets.checked(call)
        if checked is None and call.tracer != "graph" and casting.rounds_integers(target, call.result.dtype):
            targets.as_quantities(call, target, torch.promote_types(call.result.dtype, torch.float32))
    return target if checked is None else checked


def _explain_in_backward(call: Call, reason: str) -> None:
    """An error from backward passes through no wrapper, so its reason is given just before it."""
    if call.tracer not in ("graph", "jit"):
        message = f"backward is about to refuse this loss's target. Not repaired: {reason}"
        diagnostic = Diagnostic(
            "warning", "a loss's target", call.get("target").dtype, message, "scale or recode the target."
        )
        call.result.grad_fn.register_prehook(lambda _: warn_of(PATCH.id, diagnostic))
