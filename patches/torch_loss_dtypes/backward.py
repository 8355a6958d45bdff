"""Losses that take their dtypes in forward, and refuse them in backward.

A program that never calls backward meets no fault. So the loss keeps its value and dtype, only its gradient comes from
the operands in one dtype, and the repair is announced when that gradient is computed.
"""

from __future__ import annotations

import torch

from dtype_autofix.core import callsites
from dtype_autofix.core.events import Repair
from dtype_autofix.intercept import guard, tracing
from dtype_autofix.intercept.calls import Call, Plan
from dtype_autofix.numerics import casting

from . import PATCH


def mend_mixed(call: Call) -> Plan | None:
    return _give_a_gradient(call) if casting.is_sure_to_be_refused(call.get("input"), call.get("target")) else None


def mend_float16(call: Call) -> Plan | None:
    return _give_a_gradient(call) if call.outcome.dtype is call.get("target").dtype is torch.float16 else None


def _give_a_gradient(call: Call) -> Plan | None:
    input, target, loss = call.get("input"), call.get("target"), call.outcome
    if not (casting.is_float(input) and casting.is_plain(target) and loss.requires_grad):
        return None
    if not tracing.keeps_torchs_kernels():
        return None
    dtype = torch.promote_types(torch.promote_types(input.dtype, target.dtype), torch.float32)
    mended = call.replace(input=input.to(dtype), target=target.to(dtype)).run().to(loss.dtype, copy=True)
    mended.detach().copy_(loss.detach())
    name, odd = ("input", input) if target.dtype is dtype else ("target", target)
    repair = Repair(f"a loss's {name}", odd.dtype, dtype, casting.rounds_integers(odd, dtype))
    if call.tracer in ("graph", "jit") and tracing.compiler_backend() is None:
        # The graph will be run without this package's hook.
        return Plan([repair], finish=lambda _: mended)
    site = callsites.innermost()
    # Not a hook on the tensor, of which torch.save would warn.
    mended.grad_fn.register_prehook(lambda _: guard.announce(PATCH.id, repair, site))
    return Plan(finish=lambda _: mended)
