"""What refusals.py runs: each entry of torch's op_db and module_db, with wrong dtypes and with the casts by hand."""

import contextlib
import functools
import itertools
from typing import NamedTuple

import torch
from torch.nn.utils.rnn import PackedSequence
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.common_modules import module_db

HALVES, FLOAT, DOUBLE = (torch.bfloat16, torch.float16), torch.float32, torch.float64
SAMPLES_OF_EACH, ODD_OPERANDS = 3, 3
# It builds a singular matrix by a product that torch accepts in half precision, so it is no longer singular.
ROUNDED = "op/linalg.pinv.singular"


class FaultyCall(NamedTuple):
    fault: str
    narrowest: torch.dtype
    written: object
    """A function that returns the call's output and its leaves."""
    by_hand: list
    """One such function for each dtype that a person could cast to."""


def map_floats(function, tree):
    if isinstance(tree, torch.Tensor):
        return function(tree) if tree.is_floating_point() else tree.clone()
    if isinstance(tree, PackedSequence):
        return tree._replace(data=function(tree.data))
    if type(tree) in (list, tuple):
        return type(tree)(map_floats(function, each) for each in tree)
    return {name: map_floats(function, each) for name, each in tree.items()} if type(tree) is dict else tree


def with_dtypes(arguments, dtypes, cast_to):
    """The arguments with these dtypes in turn, and then cast by hand, and the leaves that they come from."""
    leaves, dtypes = [], itertools.chain(dtypes, itertools.repeat(dtypes[-1]))

    def rebuild(tensor):
        leaves.append(tensor.detach().to(next(dtypes)).requires_grad_(tensor.requires_grad))
        return leaves[-1].to(cast_to or leaves[-1].dtype, copy=True)

    return map_floats(rebuild, arguments), leaves


def floats_in(arguments):
    found = []
    map_floats(found.append, arguments)
    return found


def some(samples, arguments_of):
    """A few that are not empty, from all over the list, since the first ones seldom use any option."""
    full = [each for each in samples if all(tensor.numel() for tensor in floats_in(arguments_of(each)))]
    return full[:: -max(len(full) // SAMPLES_OF_EACH, 1)][:SAMPLES_OF_EACH]


def operators():
    names = (f"op/{info.name}.{info.variant_test_name}".rstrip(".") for info in op_db)
    return {name: functools.partial(operator_calls, info) for name, info in zip(names, op_db) if name != ROUNDED}


def operator_calls(info, device):
    samples = []
    torch.manual_seed(0)
    if info.supports_dtype(FLOAT, device):
        with contextlib.suppress(Exception):  # Some need libraries that are not installed.
            every = info.sample_inputs(device, FLOAT, requires_grad=info.supports_autograd)
            samples = list(itertools.islice(every, 60))
    variants = {"": info.op, "method, ": info.method_variant, "in place, ": info.inplace_variant}
    for sample in some(samples, lambda sample: (sample.input, sample.args, sample.kwargs)):
        arguments = (sample.input, *sample.args), dict(sample.kwargs)
        count = len(floats_in(arguments))
        faults = {str(half): [half] for half in HALVES} if count else {}
        for index, odd in itertools.product(range(min(count, ODD_OPERANDS) if count > 1 else 0), (HALVES[0], DOUBLE)):
            faults[f"operand {index} {odd}"] = [*[FLOAT] * index, odd, FLOAT]
        for (form, variant), (fault, dtypes) in itertools.product(variants.items(), faults.items()):
            if variant:
                run = functools.partial(run_operator, variant, arguments, dtypes)
                by_hand = [functools.partial(run, dtype) for dtype in {*dtypes, FLOAT}]
                narrowest = min({*dtypes, FLOAT}, key=lambda dtype: torch.finfo(dtype).bits)
                yield FaultyCall(form + fault.replace("torch.", ""), narrowest, run, by_hand)


def run_operator(variant, arguments, dtypes, cast_to=None):
    (args, kwargs), leaves = with_dtypes(arguments, dtypes, cast_to)
    return variant(*args, **kwargs), leaves


def layers():
    return {f"layer/{info.name}": functools.partial(layer_calls, info) for info in module_db}


def layer_calls(info, device):
    faults = [*((half, half) for half in HALVES), (FLOAT, HALVES[0]), (FLOAT, DOUBLE), (HALVES[0], FLOAT)]
    for training in True, False:
        torch.manual_seed(0)
        samples = info.module_inputs_func(info, device=device, dtype=FLOAT, requires_grad=training, training=training)
        runnable = [sample for sample in samples if sample.forward_input is not None]
        for sample in some(runnable, lambda sample: (sample.forward_input.args, sample.forward_input.kwargs)):
            for weights, inputs in faults:
                run = functools.partial(run_layer, info, sample, training, device, weights, inputs)
                by_hand = [functools.partial(run, dtype) for dtype in {weights, FLOAT}]
                fault = f"{inputs} into {weights}".replace("torch.", "")
                yield FaultyCall(fault, min(weights, inputs, key=lambda dtype: torch.finfo(dtype).bits), run, by_hand)


def run_layer(info, sample, training, device, weights, inputs, cast_to=None):
    built, called = sample.constructor_input, sample.forward_input
    built_with = map_floats(torch.Tensor.clone, (built.args, built.kwargs))
    layer = info.module_cls(*built_with[0], **built_with[1]).to(device, weights).train(training)
    (args, kwargs), leaves = with_dtypes((called.args, called.kwargs), [inputs], cast_to)
    if cast_to and hasattr(layer, "initialize_parameters"):  # A lazy layer draws other weights in another dtype.
        layer.initialize_parameters(*args)
    layer.to(cast_to or weights)
    with torch.set_grad_enabled(training):  # Without gradients, some layers take a fused path.
        return (layer(*args, **kwargs), list(layer.buffers())), [*layer.parameters(), *leaves]
