"""Widens an unsigned prompt, which torch refuses to join with the int64 tokens that a model picks."""

from __future__ import annotations

from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from dtype_autofix.authoring import Call, Change, Plan, Repair, after, casting, ids, on_refusal

UNPROMOTED = [dtype for dtype in casting.IDS if dtype not in casting.INTEGERS]


def changes(module: ModuleType) -> list[Change]:
    """Not on refusal, since by then `generate` has drawn a token, filled its cache and told its streamer."""
    table = {"GenerationMixin._prepare_model_inputs": "self inputs bos_token_id model_kwargs"}
    if not UNPROMOTED:
        return []
    return [
        after(module, table, _widen_prompt, when=_has_an_unsigned_prompt),
        on_refusal(module, "GenerationMixin.generate", _explain_a_prompt_left_alone, is_an_operator=False),
    ]


def _has_an_unsigned_prompt(
    self: Any = None, inputs: Any = None, bos_token_id: Any = None, model_kwargs: Any = None, *_: Any, **__: Any
) -> bool:
    prompt = model_kwargs.get("input_ids") if inputs is None and model_kwargs else inputs
    return isinstance(prompt, Tensor) and prompt.dtype in UNPROMOTED


def _widen_prompt(call: Call) -> Plan | None:
    prompt, name, model_kwargs = call.result
    # An encoder's prompt is never joined, so a model that casts it for itself meets no fault.
    if name != "input_ids" or call.get("self").config.is_encoder_decoder or not casting.is_plain(prompt):
        return None
    repair = Repair(
        "the prompt's ids", prompt.dtype, torch.int64, cast="{}.long()", by_hand="pass input_ids.long() to generate."
    )
    _require_room(prompt, call.get("self"))
    widened = prompt.long()
    result, changed = (widened, name, model_kwargs), [(name, prompt, widened)]
    return Plan([repair], finish=lambda _: result, changed=changed, averts=(RuntimeError,))


def _explain_a_prompt_left_alone(call: Call) -> None:
    """Its error comes later, from whichever operator is the first to lack a kernel for the dtype."""
    prompt = call.get("input_ids") if call.get("inputs") is None else call.get("inputs")
    if casting.is_plain(prompt) and prompt.dtype in UNPROMOTED:
        _require_room(prompt, call.get("self"))


def _require_room(prompt: Tensor, model: Any) -> None:
    ids.require_room(prompt.dtype, getattr(model.get_input_embeddings(), "num_embeddings", None))
