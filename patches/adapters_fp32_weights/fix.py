"""Lets the float32 weights that `adapters` adds work in a half-precision model.

The weights stay float32, since half precision swallows small updates. Activations are cast up on the way in, and
rounded once on the way out.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from dtype_autofix.authoring import Call, Change, Plan, Repair, after, before, casting

from .activations import casting_its_input, copy_with, is_half, weights_are_float32, widened

_ROUNDS_ITS_OUTPUT = {
    "adapters.methods.modeling": ("Adapter", "ParallelAdapter", "BertFusion", "NICECouplingBlock", "GLOWCouplingBlock"),
    "adapters.methods.prompt_tuning": ("PromptTuning",),
    "adapters.methods.reft": ("ReftUnit",),
}


def changes(module: ModuleType) -> Iterator[Change]:
    # Before the call: many of these raise nothing themselves, and promote the model's activations instead.
    for name in _ROUNDS_ITS_OUTPUT.get(module.__name__, ()):
        yield before(module, f"{name}.forward", _compute_in_float32_and_round, when=_half_meets_float32)
    part = module.__name__.rpartition(".")[2]
    if part == "lora":
        # These leave the rounding to the layer, which adds them to its own result first.
        for name in ("LoRA", "IA3", *(name for name in ("Vera", "MTLLoRA") if hasattr(module, name))):
            yield before(module, f"{name}.forward", _compute_in_float32, when=_half_meets_float32)
        for name in "LoRALinear", "LoRAMergedLinear":
            yield before(module, f"{name}.forward", _round_merged_weight, when=_half_meets_float32)
            yield after(module, f"{name}.forward", _round_output, when=_half_meets_float32)
        yield before(module, "LoRAMergedLinear.forward", _widen_for_inline_lora, when=_half_meets_float32)
    elif part == "reft":
        yield after(module, "ReftModule._gather_adapted_states", _round_reft_states, when=_has_empty_part)
    elif part == "bottleneck":
        yield after(module, "BottleneckLayer.mean", _round_average)
    elif part == "prefix_tuning":
        yield before(module, "PrefixTuningLayer.compose_single", _cast_for_prefix_gate, when=_has_half_keys)
        yield after(module, "PrefixTuningLayer.compose_single", _round_prefixed_states, when=_has_half_keys)
    elif part in ("base", "language_modeling"):
        head = "PredictionHead" if part == "base" else "CausalLMHead"
        yield before(module, f"{head}.forward", _cast_for_each_layer, when=_half_meets_float32_head)
    elif part == "dependency_parsing":
        yield before(module, "Biaffine.forward", _compute_in_float32, when=_half_meets_float32)


def _half_meets_float32(self: Any, *args: Any, **kwargs: Any) -> bool:
    return any(map(is_half, (*args, *kwargs.values()))) and weights_are_float32(self)


def _repair(dtype: torch.dtype, **steps: Any) -> Plan:
    """Where the call itself raises nothing, the next layer refuses its result."""
    repair = Repair("the activations that meet float32 adapter weights", dtype, torch.float32)
    return Plan([repair], averts=(RuntimeError,), **steps)


def _half_dtype(call: Call) -> torch.dtype:
    return next(value.dtype for value in (*call.args, *call.kwargs.values()) if is_half(value))


def _compute_in_float32(call: Call) -> Plan:
    kwargs = {name: widened(value) for name, value in call.kwargs.items()}
    return _repair(_half_dtype(call), call=call._replace(args=tuple(map(widened, call.args)), kwargs=kwargs))


def _compute_in_float32_and_round(call: Call) -> Plan:
    return _compute_in_float32(call)._replace(finish=functools.partial(_rounded, _half_dtype(call)))


def _rounded(dtype: torch.dtype, output: Any) -> Any:
    if isinstance(output, Tensor):
        return output.to(dtype)
    # The rest of a bottleneck's result goes on to fusion, which is float32 too.
    return type(output)([output[0].to(dtype), *output[1:]])


def _round_merged_weight(call: Call) -> Plan | None:
    layer, dtype = call.get("self"), _half_dtype(call)
    # `merged` is False only until the first merge, which promotes the base weight to float32 for good.
    if layer.merged is False or not casting.is_plain(layer.weight) or layer.weight.dtype is not torch.float32:
        return None
    # For this call only: an export and a later reset_adapter need the unrounded sum.
    return _repair(dtype, call=call.replace(self=copy_with(layer, weight=layer.weight.to(dtype))))


def _widen_for_inline_lora(call: Call) -> Plan | None:
    """GPT-2's layer never calls the LoRA module, but uses its parts."""
    layer = call.get("self")
    loras = {name: _widening_its_inputs(lora) for name, lora in layer.loras.items() if weights_are_float32(lora)}
    if layer.merged or not loras:
        return None
    return Plan(call=call.replace(self=copy_with(layer, loras={**layer.loras, **loras})), averts=(RuntimeError,))


def _widening_its_inputs(lora: Any) -> Any:
    parts = {name: getattr(lora, name) for name in ("lora_dropout", "gate") if hasattr(lora, name)}
    return copy_with(lora, **{name: lambda x, part=part: part(x.float()) for name, part in parts.items()})


def _round_output(call: Call) -> Plan | None:
    dtype = _half_dtype(call)
    return _repair(dtype, finish=functools.partial(_rounded, dtype)) if call.result.dtype is torch.float32 else None


def _has_empty_part(self: Any, hidden_states: Tensor) -> bool:
    return hidden_states.dtype in casting.HALVES and not (self.prefix_positions and self.suffix_positions)


def _round_reft_states(call: Call) -> Plan | None:
    """With no prefix or no suffix, an empty float32 tensor stands in, and promotes whatever it is joined to."""
    dtype = call.get("hidden_states").dtype
    if all(state.dtype is dtype for state in call.result):
        return None
    return _repair(dtype, finish=lambda states: [state.to(dtype) for state in states])


def _round_average(call: Call) -> Plan | None:
    """The weights of the average are float32."""
    given = call.get("states")[0].hidden_states
    return _round_fields(call.result, ["hidden_states"], given.dtype) if is_half(given) else None


def _has_half_keys(self: Any, adapter_setup: str, state: Any, *args: Any, **kwargs: Any) -> bool:
    return is_half(state.key_states)


def _cast_for_prefix_gate(call: Call) -> Plan | None:
    layer, name = call.get("self"), call.get("adapter_setup")
    if name not in layer.prefix_gates or not weights_are_float32(gate := layer.prefix_gates[name]):
        return None
    return Plan(
        call=call.replace(self=copy_with(layer, prefix_gates={name: casting_its_input(gate)})), averts=(RuntimeError,)
    )


def _round_prefixed_states(call: Call) -> Plan | None:
    return _round_fields(call.result, ["key_states", "value_states"], call.get("state").key_states.dtype)


def _round_fields(state: Any, names: list[str], dtype: torch.dtype) -> Plan | None:
    if getattr(state, names[0]).dtype is dtype:
        return None
    return _repair(dtype, finish=lambda _: state._replace(**{name: getattr(state, name).to(dtype) for name in names}))


def _hidden_states(outputs: Any) -> Any:
    return outputs if outputs is None or isinstance(outputs, Tensor) else outputs[0]


def _half_meets_float32_head(self: Any, *args: Any, **kwargs: Any) -> bool:
    return _half_meets_float32(self, _hidden_states(args[0] if args else kwargs.get("outputs")))


def _cast_for_each_layer(call: Call) -> Plan:
    """Layer by layer, because a language-model head ends in one that is tied to the half-precision embeddings."""
    head, hidden = call.args[0], _hidden_states(call.args[1] if call.args[1:] else call.kwargs["outputs"])
    layers = {name: casting_its_input(layer) for name, layer in head._modules.items()}
    return _repair(hidden.dtype, call=call.replace(self=copy_with(head, _modules=layers)))
