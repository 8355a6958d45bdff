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
from torch import Tensor, nn

from dtype_autofix.tensors import casting
from dtype_autofix.wrapping import Change, Function, Wrap

from .activations import announce, feeding, is_half, twin, weights_are_float32, widened

_ROUNDS_ITS_OUTPUT = {
    "adapters.methods.modeling": ("Adapter", "ParallelAdapter", "BertFusion", "NICECouplingBlock", "GLOWCouplingBlock"),
    "adapters.methods.prompt_tuning": ("PromptTuning",),
    "adapters.methods.reft": ("ReftUnit",),
}


def changes(module: ModuleType) -> Iterator[Change]:
    for name in _ROUNDS_ITS_OUTPUT.get(module.__name__, ()):
        yield Wrap(module, f"{name}.forward", functools.partial(_in_float32, rounds=True))
    part = module.__name__.rpartition(".")[2]
    if part == "lora":
        # These leave the rounding to the layer, which adds them to its own result first.
        for name in ("LoRA", "IA3", *(name for name in ("Vera", "MTLLoRA") if hasattr(module, name))):
            yield Wrap(module, f"{name}.forward", functools.partial(_in_float32, rounds=False))
        yield Wrap(module, "LoRALinear.forward", functools.partial(_wrap_lora_layer, is_inline=False))
        yield Wrap(module, "LoRAMergedLinear.forward", functools.partial(_wrap_lora_layer, is_inline=True))
    elif part == "reft":
        yield Wrap(module, "ReftModule._gather_adapted_states", _wrap_reft_gather)
    elif part == "bottleneck":
        yield Wrap(module, "BottleneckLayer.mean", _wrap_average)
    elif part == "prefix_tuning":
        yield Wrap(module, "PrefixTuningLayer.compose_single", _wrap_prefix)
    elif part == "base":
        yield Wrap(module, "PredictionHead.forward", _wrap_head)
    elif part == "language_modeling":
        yield Wrap(module, "CausalLMHead.forward", _wrap_head)
    elif part == "dependency_parsing":
        yield Wrap(module, "Biaffine.forward", functools.partial(_in_float32, rounds=False))


def _in_float32(original: Function, rounds: bool) -> Function:
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        halves = [value for value in (*args, *kwargs.values()) if is_half(value)]
        if not halves or not weights_are_float32(self):
            return original(self, *args, **kwargs)
        announce(halves[0].dtype)
        output = original(self, *map(widened, args), **{name: widened(value) for name, value in kwargs.items()})
        if not rounds:
            return output
        if isinstance(output, Tensor):
            return output.to(halves[0].dtype)
        # The rest of a bottleneck's result goes on to fusion, which is float32 too.
        return type(output)([output[0].to(halves[0].dtype), *output[1:]])

    return forward


def _wrap_lora_layer(original: Function, is_inline: bool) -> Function:
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        x: Any = args[0] if args else next(iter(kwargs.values()), None)
        if not is_half(x):
            return original(self, *args, **kwargs)
        # `merged` is False only until the first merge, which promotes the base weight to float32 for good.
        if self.merged is not False and casting.is_float(self.weight) and self.weight.dtype is torch.float32:
            announce(x.dtype)
            # For this call only: an export and a later reset_adapter need the unrounded sum.
            self = twin(self, weight=self.weight.to(x.dtype))
        if is_inline and not self.merged:  # GPT-2's layer never calls the LoRA module, but uses its parts.
            loras = {name: _feeding_lora(lora) for name, lora in self.loras.items() if weights_are_float32(lora)}
            self = twin(self, loras={**self.loras, **loras}) if loras else self
        output = original(self, *args, **kwargs)
        if output.dtype is not torch.float32:
            return output
        announce(x.dtype)
        return output.to(x.dtype)

    return forward


def _feeding_lora(lora: Any) -> Any:
    parts = {name: getattr(lora, name) for name in ("lora_dropout", "gate") if hasattr(lora, name)}
    return twin(lora, **{name: lambda x, part=part: part(x.float()) for name, part in parts.items()})


def _wrap_reft_gather(original: Function) -> Function:
    def _gather_adapted_states(self: Any, hidden_states: Tensor) -> Any:
        # With no prefix or no suffix, an empty float32 tensor stands in, and promotes whatever it is joined to.
        states = original(self, hidden_states)
        if hidden_states.dtype not in casting.HALVES or all(state.dtype is hidden_states.dtype for state in states):
            return states
        announce(hidden_states.dtype)
        return [state.to(hidden_states.dtype) for state in states]

    return _gather_adapted_states


def _wrap_average(original: Function) -> Function:
    def mean(self: Any, states: Any, weights: Tensor) -> Any:
        result, given = original(self, states, weights), states[0].hidden_states
        if not is_half(given) or result.hidden_states.dtype is given.dtype:
            return result
        announce(given.dtype)  # The weights of the average are float32.
        return result._replace(hidden_states=result.hidden_states.to(given.dtype))

    return mean


def _wrap_prefix(original: Function) -> Function:
    def compose_single(self: Any, adapter_setup: str, state: Any, *args: Any, **kwargs: Any) -> Any:
        if not is_half(state.key_states):
            return original(self, adapter_setup, state, *args, **kwargs)
        if adapter_setup in self.prefix_gates:
            self = twin(self, prefix_gates={adapter_setup: feeding(self.prefix_gates[adapter_setup])})
        result, dtype = original(self, adapter_setup, state, *args, **kwargs), state.key_states.dtype
        if result.key_states.dtype is dtype:
            return result
        announce(dtype)
        return result._replace(key_states=result.key_states.to(dtype), value_states=result.value_states.to(dtype))

    return compose_single


def _wrap_head(original: Function) -> Function:
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        given = args[0] if args else kwargs.get("outputs")
        hidden = given if given is None or isinstance(given, Tensor) else given[0]
        if is_half(hidden) and weights_are_float32(self):
            # Layer by layer, because a language-model head ends in one that is tied to the half-precision embeddings.
            self = twin(self, _modules={name: feeding(layer) for name, layer in self._modules.items()})
        return original(self, *args, **kwargs)

    return forward
