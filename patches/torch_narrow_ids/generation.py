"""Widens an unsigned prompt, which torch refuses to join with the int64 tokens that a model picks."""

from __future__ import annotations

import functools
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from dtype_autofix.core.engine import Change
from dtype_autofix.core.events import Repair
from dtype_autofix.intercept.calls import Call, Plan, tensors_in
from dtype_autofix.intercept.rules import after, on_refusal
from dtype_autofix.numerics import casting

from . import PATCH

UNPROMOTED = [dtype for dtype in casting.IDS if dtype not in casting.INTEGERS]
_JOINS = dict.fromkeys(["cat", "concat", "concatenate", "stack", "hstack", "vstack"], "tensors")


def changes(module: ModuleType) -> list[Change]:
    """Not on refusal, since by then `generate` has drawn a token, filled its cache and told its streamer."""
    table = {"GenerationMixin._prepare_model_inputs": "self inputs bos_token_id model_kwargs"}
    return [*after(module, table, _widen_prompt, when=_has_an_unsigned_prompt)] if UNPROMOTED else []


def _has_an_unsigned_prompt(
    self: Any = None, inputs: Any = None, bos_token_id: Any = None, model_kwargs: Any = None, *_: Any, **__: Any
) -> bool:
    prompt = model_kwargs.get("input_ids") if inputs is None and model_kwargs else inputs
    return isinstance(prompt, Tensor) and prompt.dtype in UNPROMOTED


def _widen_prompt(call: Call) -> Plan | None:
    prompt, name, model_kwargs = call.outcome
    # An encoder's prompt is never joined, so a model that casts it for itself meets no fault.
    if name != "input_ids" or call.get("self").config.is_encoder_decoder or not casting.is_plain(prompt):
        return None
    repair = Repair("the prompt's ids", prompt.dtype, torch.int64, by_hand="pass input_ids.long() to generate.")
    return Plan([repair], finish=lambda _: (prompt.long(), name, model_kwargs))


@functools.cache
def watch_joins() -> None:
    """These are called too often to be wrapped in a program that has shown no unsigned ids."""
    for change in on_refusal(torch, _JOINS, _widen_parts, spares_fallbacks=True):
        change.apply(PATCH.id)


def _widen_parts(call: Call) -> Plan | None:
    parts = list(tensors_in(call.get("tensors")))
    dtypes = {part.dtype for part in parts}
    if torch.int64 not in dtypes or not dtypes <= set(casting.IDS) or not all(map(casting.is_plain, parts)):
        return None
    repairs = [Repair("ids", dtype, torch.int64) for dtype in UNPROMOTED if dtype in dtypes]
    return Plan(repairs, mend={"tensors": lambda tensors: [each.long() for each in tensors]}) if repairs else None
