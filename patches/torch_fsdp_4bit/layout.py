"""Decides how to split one FSDP unit so that it flattens, and so that its packed bytes are copied but never cast.

It looks at shapes and dtypes alone, so every rank decides the same, even where only rank 0 holds the values.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field

import torch
from torch import nn

from dtype_autofix.authoring import Decline


def _is_a(weight: nn.Parameter, class_name: str) -> bool:
    return any(kind.__name__ == class_name for kind in type(weight).__mro__)


def _is_packed(weight: nn.Parameter) -> bool:
    return _is_a(weight, "Params4bit")


@dataclass
class Unit:
    root: nn.Module
    weights_by_owner: dict[nn.Module, list[nn.Parameter]]
    compute_dtype: torch.dtype | None
    mixes_frozen_and_trainable: bool
    upcasts_trainable: bool
    """accelerate casts every flat parameter that has a trainable part to float32."""

    @classmethod
    def of(
        cls,
        root: nn.Module,
        ignored: Collection[nn.Parameter],
        compute_dtype: torch.dtype | None,
        mixes_frozen_and_trainable: bool,
        upcasts_trainable: bool,
    ) -> Unit:
        owners = {}
        for module in root.modules():
            weights = module.parameters(recurse=False)
            if managed := [w for w in weights if w not in ignored and not getattr(w, "_fsdp_flattened", False)]:
                owners[module] = managed
        return cls(root, owners, compute_dtype, mixes_frozen_and_trainable, upcasts_trainable)

    @property
    def weights(self) -> list[nn.Parameter]:
        return [weight for weights in self.weights_by_owner.values() for weight in weights]

    @property
    def is_quantized(self) -> bool:
        return any(_is_packed(weight) or _is_a(weight, "Int8Params") for weight in self.weights)

    @property
    def flattens(self) -> bool:
        return self.can_flatten(self.weights) and self.weights[0].is_floating_point()

    @property
    def has_fault(self) -> bool:
        if not self.flattens:
            return True
        if not any(getattr(weight, "quant_state", None) is not None for weight in self.weights):
            return False
        dtype = self.weights[0].dtype
        return self.compute_dtype not in (None, dtype) or self.would_upcast(self.weights, dtype)

    def can_flatten(self, weights: list[nn.Parameter]) -> bool:
        frozen_is_uniform = self.mixes_frozen_and_trainable or len({weight.requires_grad for weight in weights}) < 2
        return frozen_is_uniform and len({weight.dtype for weight in weights}) < 2

    def would_upcast(self, weights: list[nn.Parameter], dtype: torch.dtype) -> bool:
        return self.upcasts_trainable and dtype is not torch.float32 and any(w.requires_grad for w in weights)


@dataclass
class Plan:
    storage: dict[nn.Module, torch.dtype] = field(default_factory=dict)
    """The dtype that each 4-bit layer's bytes are viewed as."""
    own_units: set[nn.Module] = field(default_factory=set)


def plan(unit: Unit) -> Plan:
    if any(_is_a(weight, "Int8Params") for weight in unit.weights):
        raise Decline("FSDP1 cannot shard 8-bit weights. Load in 4 bits, or list them in ignored_states.")
    owners = unit.weights_by_owner
    layers = [owner for owner, weights in owners.items() if any(map(_is_packed, weights))]
    result, dtype = Plan(), _frozen_dtype(unit, layers[0])

    staying: list[nn.Parameter] = []
    for owner, weights in owners.items():
        if owner not in layers:
            differs = any(weight.requires_grad or weight.dtype is not dtype for weight in weights)
            if differs and _can_stand_alone(unit, owner):
                result.own_units.add(owner)
            else:
                staying += weights
    if not unit.can_flatten(staying):
        raise Decline(
            "weights beside the 4-bit ones differ in dtype or in requires_grad, and have no layer of their own to "
            "wrap. Give them one dtype, and set use_orig_params=True."
        )
    dtype = staying[0].dtype if staying else dtype
    unit_is_safe = unit.compute_dtype in (None, dtype) and not any(weight.requires_grad for weight in staying)

    for layer in layers:
        biases = [weight for weight in owners[layer] if not _is_packed(weight)]
        stays = unit_is_safe and all(bias.dtype is dtype and not bias.requires_grad for bias in biases)
        storage = dtype if stays else biases[0].dtype if biases else unit.compute_dtype or dtype
        _check_layer(unit, layer, biases, storage)
        result.storage[layer] = storage
        if not stays and layer is not unit.root:
            result.own_units.add(layer)
    return result


def _frozen_dtype(unit: Unit, layer: nn.Module) -> torch.dtype:
    sizes: Counter[torch.dtype] = Counter()
    for weight in unit.weights:
        if weight.is_floating_point() and not weight.requires_grad and not _is_packed(weight):
            sizes[weight.dtype] += weight.numel()
    if sizes:
        return sizes.most_common(1)[0][0]
    return unit.compute_dtype or getattr(layer, "compute_dtype", None) or torch.bfloat16


def _can_stand_alone(unit: Unit, owner: nn.Module) -> bool:
    """FSDP gathers a unit's weights only while its forward runs, so they must be used there and nowhere else."""
    weights = unit.weights_by_owner[owner]
    uses = Counter(id(weight) for weight in unit.weights)
    return (
        owner is not unit.root
        and type(owner).forward is not nn.Module.forward
        and not any(child in unit.weights_by_owner for child in owner.modules() if child is not owner)
        and all(uses[id(weight)] == 1 for weight in weights)
        and unit.can_flatten(weights)
    )


def _check_layer(unit: Unit, layer: nn.Module, biases: list[nn.Parameter], storage: torch.dtype) -> None:
    weight = layer.weight
    if not hasattr(layer, "quant_storage"):
        raise Decline("this bitsandbytes reads 4-bit weights only as uint8. Upgrade it to 0.43 or later.")
    if weight.quant_state is None or weight.shape[1:] != (1,):
        raise Decline(
            "the 4-bit weights are not packed yet, or are packed for CPU inference. Move the model to its device on "
            "every rank, and wrap it before its first forward."
        )
    size = weight.numel() * weight.element_size()
    if size % (torch.finfo(storage).bits // 8):
        raise Decline(
            f"a layer's {size} packed bytes do not divide into {storage} values. Leave that layer unquantized "
            "(llm_int8_skip_modules), or list its weight in ignored_states."
        )
    if not unit.mixes_frozen_and_trainable and any(bias.requires_grad for bias in biases):
        raise Decline("a 4-bit layer has a trainable bias. Freeze it, or set use_orig_params=True.")
    if unit.would_upcast(biases, storage):
        raise Decline("a 4-bit layer has a trainable bias, which accelerate casts. Freeze it, or make it float32.")
