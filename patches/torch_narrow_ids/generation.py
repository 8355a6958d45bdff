"""Widens an unsigned prompt, which torch refuses to join with the int64 tokens that a model picks."""

from __future__ import annotations

from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from dtype_autofix.authoring import Call, Change, Plan, Repair, after, casting, ids

UNPROMOTED = [dtype for dtype in casting.IDS if dtype not in casting.INTEGERS]


def changes(module: ModuleType) -> list[Change]:
    """Not on refusal, since by then `generate` has drawn a token, filled its cache and told its streamer."""
    table = {"GenerationMixin._prepare_model_inputs": "self inputs bos_token_id model_kwargs"}
    return [after(module, table, _widen_prompt, when=_has_an_unsigned_prompt)] if UNPROMOTED else []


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
    # If this declines, so does the embedding, whose error then stands.
    embedding = call.get("self").get_input_embeddings()
    ids.require_room(prompt.dtype, getattr(embedding, "num_embeddings", None))
    widened = prompt.long()
    result, changed = (widened, name, model_kwargs), [(name, prompt, widened)]
    return Plan([repair], finish=lambda _: result, changed=changed, averts=(RuntimeError,))
