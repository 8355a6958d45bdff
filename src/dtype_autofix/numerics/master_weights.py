"""Turns an optimizer's half-precision parameters into float32 ones, whole or not at all.

Planning finds all that has to follow the weights, and makes the float32 copies. Committing only swaps them in.
"""

from __future__ import annotations

import functools
import gc
import weakref
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils.parametrize import ParametrizationList

from dtype_autofix.context import dynamo
from dtype_autofix.core.events import PREFIX, Repair, size_in_words
from dtype_autofix.intercept.calls import Decline, Plan
from dtype_autofix.intercept.guard import DeliberateError
from dtype_autofix.numerics import casting, holders, resumes, weight_copies
from dtype_autofix.numerics.holders import storage_of

_FLATTENED = ("_fsdp_flattened", "_is_flat_param", "ds_id", "_hp_mapping", "main_grad")
_DDP_NAMES = (
    "_build_params_for_reducer",
    "_ddp_init_helper",
    "_build_debug_param_to_name_mapping",
    "_set_static_graph",
)


def trainable(optimizer: Any, dtypes: Collection[torch.dtype]) -> list[nn.Parameter]:
    groups = optimizer.param_groups
    return [weight for group in groups for weight in group["params"] if weight.dtype in dtypes and weight.requires_grad]


def plan(optimizer: Any, weights: list[nn.Parameter]) -> Plan:
    if resumes.has_rounded(optimizer, weights):
        raise resumes.refusal()
    _check_that_they_can_be_retyped(optimizer, weights)
    objects = _live_objects(weights)
    modules = [each for each in objects if issubclass(type(each), nn.Module) and "_parameters" in vars(each)]
    tensors = [each for each in objects if type(each) in (Tensor, nn.Parameter) and storage_of(each)]
    others = [each for each in objects if issubclass(type(each), torch.optim.Optimizer) and each is not optimizer]
    optimizers = [optimizer, *others]
    # What an optimizer trains is a model in its own right, and no copy.
    trained = {
        storage_of(w) for each in optimizers for group in getattr(each, "param_groups", ()) for w in group["params"]
    }
    copies = weight_copies.find(weights, [each for each in tensors if storage_of(each) not in trained], objects)
    chosen = [*weights, *copies]
    storages = {storage_of(each) for each in (*chosen, *_companions(modules, set(map(id, chosen))))}
    retyped = _sharing(storages, tensors, modules)
    ids = set(map(id, retyped))
    wrappers = [each for each in modules if _is_ddp_over(each, ids)]
    if any(vars(each).get("optim") is optimizer for each in optimizers):
        raise Decline("ZeroRedundancyOptimizer gives each rank other weights. Make them float32 before it is built.")
    holders.require_none(
        retyped, tensors, objects, rebuilt=[each for wrapper in wrappers for each in wrapper.parameters()]
    )
    try:
        swaps = _float32_copies(retyped)
        moments = [entry for each in optimizers for entry in _float32_moments(each, ids)]
    except torch.cuda.OutOfMemoryError as error:
        error.__notes__ = [f"{PREFIX} The trainable weights have to be float32. Train fewer of them, or use bfloat16."]
        raise
    repair = Repair("the trainable weights", weights[0].dtype, torch.float32, detail=_cost(weights, copies))
    return Plan([repair], commit=functools.partial(_commit, swaps, moments, wrappers))


def _check_that_they_can_be_retyped(optimizer: Any, weights: list[nn.Parameter]) -> None:
    if getattr(optimizer, "parameters_as_bucket_view", False) or any(
        type(weight) not in (nn.Parameter, Tensor) or (not storage_of(weight) and weight.numel()) or _is_flat(weight)
        for weight in weights
    ):
        raise Decline("the weights are sharded, flattened or quantized. Make them float32 before they are wrapped.")
    if hasattr(optimizer, "_allreduce_grad_async"):
        raise Decline("Horovod is bound to the weights as they are. Make them float32 before wrapping the optimizer.")


def _is_flat(weight: Tensor) -> bool:
    return any(hasattr(weight, mark) for mark in _FLATTENED)


def _live_objects(weights: list[nn.Parameter]) -> list[Any]:
    """An optimizer has no link to its model, so the model has to be searched for."""
    gc.collect()  # Otherwise garbage, which differs between ranks, could sway the decision.
    objects = gc.get_objects()
    if not set(map(id, weights)) <= set(map(id, objects)):  # gc.freeze() has hidden them.
        gc.unfreeze()
        objects = gc.get_objects()
        gc.freeze()
    return objects


def _companions(modules: list[nn.Module], weights: set[int]) -> Iterator[Tensor]:
    """What is computed with the weights, and so needs their dtype: running statistics, a spectral norm's vectors."""
    for module in modules:
        if not weights.isdisjoint(map(id, module._parameters.values())):
            is_whole = isinstance(module, (ParametrizationList, nn.modules.batchnorm._NormBase))
            others = [*module.parameters(), *module.buffers()] if is_whole else module.buffers(recurse=False)
            yield from (each for each in others if casting.is_plain(each) and each.dtype in casting.HALVES)


def _sharing(storages: set[Any], tensors: list[Tensor], modules: list[nn.Module]) -> list[Tensor]:
    """The tensors that are views of the same memory have to go on being so."""
    sharing = [each for each in tensors if storage_of(each) in storages]
    dtypes = {storage_of(each): each.dtype for each in sharing if each.requires_grad or each.dtype in casting.HALVES}
    odd = {id(each) for each in sharing if each.grad_fn is not None or each.dtype is not dtypes[storage_of(each)]}
    for module in modules:
        for name, value in {**vars(module), **module._parameters, **module._buffers}.items():
            if id(value) in odd:
                raise Decline(
                    f"{type(module).__name__}.{name} is a view of a weight that could not follow it to float32. "
                    "Make the weights float32 before it is taken."
                )
    return [each for each in sharing if id(each) not in odd]


def _is_ddp_over(module: nn.Module, retyped: set[int]) -> bool:
    if not isinstance(module, DistributedDataParallel) or retyped.isdisjoint(map(id, module.parameters())):
        return False
    is_special = getattr(module, "mixed_precision", None) or getattr(module, "_delay_all_reduce_params", None)
    if is_special or not all(hasattr(module, name) for name in _DDP_NAMES):
        raise Decline("this DistributedDataParallel cannot be set up anew. Make the weights float32 before wrapping.")
    return True


def _float32_copies(tensors: list[Tensor]) -> list[tuple[Tensor, Tensor, Tensor | None]]:
    """Each tensor, with its new values and its new gradient."""
    wide: dict[Any, Tensor] = {}
    swaps = []
    for tensor in tensors:
        if (key := storage_of(tensor)) not in wide:
            wide[key] = tensor.new_empty(0).set_(tensor.untyped_storage()).float()
        values = wide[key].as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
        swaps.append((tensor, values, None if tensor.grad is None else tensor.grad.float()))
    return swaps


def _float32_moments(optimizer: Any, retyped: set[int]) -> Iterator[tuple[dict[str, Any], str, Tensor]]:
    for weight, state in list(vars(optimizer).get("state", {}).items()):
        for name, value in state.items() if id(weight) in retyped else ():
            if isinstance(value, Tensor) and value.dtype in casting.HALVES:
                yield state, name, value.float()


def _cost(weights: list[nn.Parameter], copies: list[Tensor]) -> str:
    size, more = (size_in_words(sum(map(Tensor.numel, each)) * 2) for each in (weights, copies))
    cost = f"{len(weights)} tensors take {size} more memory, as do their gradients and each optimizer moment"
    return (
        f"{cost}; earlier copies of them, such as an EMA, become float32 too and take {more} more" if copies else cost
    )


def _commit(swaps: list[Any], moments: list[Any], wrappers: list[DistributedDataParallel]) -> None:
    earlier = [(tensor, tensor.data, tensor.grad) for tensor, _, _ in swaps]
    try:
        _swap(swaps)
        for wrapper in wrappers:
            _rebuild_reducer(wrapper)
    except Exception as error:
        _swap(earlier)
        for wrapper in wrappers:
            wrapper.register_forward_pre_hook(_stop_for(error))
        raise
    for state, name, value in moments:
        state[name] = value
    dynamo.forget_compiled_code()  # Its guards may not look at a weight's dtype again, and the old kernels would run.
    for tensor, values, _ in earlier:
        if type(tensor) is Tensor and not tensor.requires_grad and not _is_resizable(values):
            weakref.finalize(tensor, id, values)  # A NumPy array points into that memory, and holds only this tensor.


def _is_resizable(tensor: Tensor) -> bool:
    return getattr(tensor.untyped_storage(), "resizable", bool)()


def _swap(swaps: list[Any]) -> None:
    for tensor, values, gradient in swaps:
        tensor.grad = None
        tensor.data = values
        tensor.grad = gradient


def _rebuild_reducer(model: DistributedDataParallel) -> None:
    """A retyped weight has lost DDP's hook, so from now on each rank would silently train on its own gradients."""
    parameters, sparse = model._build_params_for_reducer()
    model._ddp_init_helper(parameters, sparse, model._build_debug_param_to_name_mapping(parameters), model.static_graph)
    model._has_rebuilt_buckets = False
    if model.static_graph:
        model.static_graph = False
        model._set_static_graph()
    for hook, state in getattr(model, "_comm_hooks", ()):
        torch.distributed._register_comm_hook(model.reducer, state, hook)


def _stop_for(error: Exception) -> Callable[..., None]:
    """Putting the weights back does not bring the hooks back."""
    message = f"{PREFIX} DistributedDataParallel could not be set up anew, so its ranks would drift apart: {error!r}"

    def stop(*_: Any) -> None:
        raise DeliberateError(message)

    return stop
