"""Promotes the operands of a matrix product to the wider float, as elementwise operators do."""

from __future__ import annotations

from types import ModuleType

import torch

from dtype_autofix.authoring import Call, Change, Plan, casting, layers, on_refusal, operands, promotion, spellings

# Every backend leaves these to torch's own kernels, which want one dtype.
_WANT_ONE_DTYPE = "matmul __matmul__ linalg.matmul mm bmm addmm baddbmm"
_OTHERS = """
    mv dot vdot inner addmv addbmm einsum tensordot chain_matmul cross
    linalg.multi_dot linalg.vecdot linalg.cross
"""


def changes(module: ModuleType) -> list[Change]:
    return [
        on_refusal(torch, spellings(torch, _WANT_ONE_DTYPE), _promote, will_refuse=_will_refuse, skip_if_caught=True),
        on_refusal(torch, spellings(torch, _OTHERS), _promote, skip_if_caught=True),
    ]


def _promote(call: Call) -> Plan | None:
    if layers.is_conv1d(call) or layers.adds_an_attention_mask(call):
        return None
    return promotion.plan("an operand of a matrix product", call)


def _will_refuse(call: Call) -> bool:
    floats = operands.floats_of(call)
    if len(floats) < 2 or "out" in call.kwargs or any(each.dim() < 2 for each in floats[-2:]):
        return False
    return casting.is_sure_to_be_refused(*floats[-2:])
