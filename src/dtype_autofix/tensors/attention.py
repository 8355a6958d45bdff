"""The one interception of scaled_dot_product_attention, to which patches add their rules."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from dtype_autofix.notices import runs_when_traced
from dtype_autofix.tensors import builtin_wrappers, casting, probing, tracing
from dtype_autofix.tensors.calls import Call
from dtype_autofix.wrapping import Alias, Change, Function, Wrap

NAME = "scaled_dot_product_attention"
OPERANDS = ("query", "key", "value")

Rule = Callable[[Call], None]
# Operands come first, since the right mask depends on their dtype.
_rules: dict[str, Rule | None] = {"operands": None, "mask": None}


@dataclass
class _AddRule:
    stage: str
    rule: Rule

    def apply(self, patch_id: str) -> bool:
        is_new = _rules[self.stage] is None
        _rules[self.stage] = self.rule
        return is_new

    def undo(self) -> None:
        _rules[self.stage] = None


class _SharedWrap(Wrap):
    def apply(self, patch_id: str) -> bool:
        return super().apply("attention")


def intercept(stage: str, rule: Rule) -> list[Change]:
    return [
        _SharedWrap(torch.nn.functional, NAME, _wrap),
        Alias(torch._C._nn, NAME, torch.nn.functional),
        _AddRule(stage, rule),
    ]


def _wrap(original: Function) -> Function:
    plain, boolean, double, autocasts = Tensor, torch.bool, torch.float64, probing.is_any_autocast_enabled
    examine = tracing.no_frame_of_its_own(_examine, host=torch.nn.functional.relu)

    def attend(*args: Any, **kwargs: Any) -> Any:
        if len(args) > 2:
            query, key, value = args[:3]
            if type(query) is plain and type(key) is plain and type(value) is plain:
                dtype = query.dtype
                mask = args[3] if len(args) > 3 else kwargs.get("attn_mask")
                operands_agree = key.dtype is dtype is value.dtype or (
                    autocasts() and double not in (dtype, key.dtype, value.dtype)
                )
                if operands_agree and (
                    mask is None
                    or (
                        type(mask) is plain
                        and (mask.dtype is boolean or mask.dtype is dtype)
                        and not (query.requires_grad and query.is_cuda)
                    )
                ):
                    return original(*args, **kwargs)
        return examine(original, args, kwargs)

    return builtin_wrappers.passing_for_builtin(original, attend, NAME)


def _examine(original: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if builtin_wrappers.was_bound(args, NAME):
        return torch.nn.functional.scaled_dot_product_attention(*args[1:], **kwargs)
    call = Call((*OPERANDS, "attn_mask"), args, kwargs)
    mask = call.get("attn_mask")
    if (
        all([casting.is_float(call.get(name)) for name in OPERANDS])  # noqa: C419 (old dynamo has no generators)
        and (mask is None or casting.is_plain(mask))
        and not _has_foreign_kernel(call.get("query").device.type)
    ):
        for rule in _rules.values():
            if rule is not None:
                rule(call)
    return call.run(original)


def _has_kernel(key: str) -> bool:
    return torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{NAME}", key)


@runs_when_traced
def _has_foreign_kernel(device_type: str) -> bool:
    """Only torch's own composite kernel is known to have these faults."""
    key = device_type.upper() if hasattr(torch._C.DispatchKey, f"Autograd{device_type.upper()}") else "PrivateUse1"
    return device_type != "meta" and (_has_kernel(key) or _has_kernel(f"Autograd{key}"))


@runs_when_traced
def seen_by_kernel(dtype: torch.dtype, device_type: str) -> torch.dtype:
    """The dtype that an operand has once autocast is done with it."""
    autocast = probing.autocast_dtype(device_type)
    if autocast is None or dtype not in casting.FLOATS or dtype is torch.float64:
        return dtype
    return dtype if device_type == "cpu" and not _has_kernel("AutocastCPU") else autocast
