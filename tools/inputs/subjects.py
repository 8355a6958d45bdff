"""What compare.py runs. A subject takes a precision and a device, and yields runs that return output and leaves."""

import contextlib
import functools
import inspect
import re
import tempfile
import zlib

import torch
import transformers
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.common_modules import module_db
from torch.utils._pytree import tree_leaves
from transformers.models.auto import modeling_auto

MAX_WEIGHTS = 12_000_000
DEPTH = r"(num_hidden_layers|num_layers|n_layers?|(en|de)coder_layers|^depths?)$"
WIDTH = r"(hidden_sizes?|d_model|n_embd|embed_dim|embedding_size|^dim|hidden_dim|emb_dim)$"
HEAD_WIDTH = r"(head_dim|d_kv)$"
NARROW = {
    WIDTH: 64,
    HEAD_WIDTH: 32,
    r"(intermediate_size|ffn_dim|d_ff|n_inner|d_inner|ffn_hidden_size|intermediate_size_mlp)$": 64,
    r"(attention_heads|num_heads|n_heads?|num_key_value_heads)$": 2,
    r"(num_experts|num_local_experts|n_routed_experts)$": 8,
    r"(num_experts_per_tok|n_group|topk_group)$": 2,
    r"vocab_size": 512,
    r"token_(id|index)$": 1,
    r"^image_size$": 224,
}
# Some architectures tie other settings to their depth, or to the width of a head.
WAYS_TO_SHRINK = [{**NARROW, DEPTH: 2}, NARROW, {**NARROW, DEPTH: 2, WIDTH: 256, HEAD_WIDTH: 128}]


def dtype_of(precision):
    return torch.bfloat16 if precision == "bfloat16" else torch.float32


def models():
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    names = {*modeling_auto.MODEL_MAPPING_NAMES, *modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES}
    return {f"model/{name}": functools.partial(model_runs, name) for name in names}


def shrunk(settings, sizes):
    result, depth = {}, settings.get("num_hidden_layers")
    for name, value in settings.items():
        limits = [size for pattern, size in sizes.items() if re.search(pattern, str(name))]
        if isinstance(value, dict):
            value = shrunk(value, sizes)
        elif type(value) is int:
            value = min([value, *limits])
        elif isinstance(value, (list, tuple)) and limits and all(type(each) is int for each in value):
            value = [min([each, *limits]) for each in value]
        elif isinstance(value, list) and DEPTH in sizes and len(value) == depth and "layer" in name:
            value = value[:1] + value[-1:]
        result[name] = value
    return result


@functools.cache
def toy_sizes(name):
    """The first way of shrinking that leaves a model which runs in float32."""
    for sizes in WAYS_TO_SHRINK:
        with contextlib.suppress(Exception), torch.random.fork_rng(), torch.autocast("cpu", enabled=False):
            run_model(name, "float32", sizes)
            return sizes
    return None


def model_runs(name, precision, device):
    sizes = toy_sizes(name)
    sources = (False, True) if is_also_loaded(name) else (False,)
    return [functools.partial(run_model, name, precision, sizes, device, each) for each in sources] if sizes else []


def run_model(name, precision, sizes, device="cpu", is_from_disk=False):
    model, inputs = toy_model(name, precision, sizes, device, is_from_disk)
    output = model(**inputs)
    return dict(output) if isinstance(output, dict) else output, list(model.parameters())


def toy_model(name, precision, sizes, device, is_from_disk=False):
    config_class = transformers.CONFIG_MAPPING[name]
    config = config_class.from_dict(shrunk(config_class().to_dict(), sizes))
    is_causal = name in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    builder = transformers.AutoModelForCausalLM if is_causal else transformers.AutoModel
    with torch.autocast("cpu", enabled=False):
        with torch.device("meta"):
            if builder.from_config(config).num_parameters() > MAX_WEIGHTS:
                raise ValueError("it does not shrink to a toy")
        model = builder.from_config(config, dtype=torch.float32)
        model = (reloaded(model) if is_from_disk else model).to(device, dtype_of(precision)).train()
    return model, {key: value.to(device) for key, value in inputs_for(model, is_causal, dtype_of(precision)).items()}


def is_also_loaded(name):
    """`from_pretrained` builds a model on the meta device and then fills it, which `from_config` never does."""
    return name in ("bert", "gpt2", "llama") or zlib.crc32(name.encode()) % 4 == 0


def reloaded(model):
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        return type(model).from_pretrained(folder)


def inputs_for(model, is_causal, dtype):
    config, ids = model.config, torch.randint(3, 30, (2, 8))
    accepted, inputs = set(inspect.signature(model.forward).parameters), {}
    if "input_ids" in accepted:
        inputs.update(input_ids=ids, attention_mask=(torch.arange(8) >= torch.tensor([[2], [0]])).long())
        if is_causal:
            inputs["labels"] = ids
    if config.is_encoder_decoder and "decoder_input_ids" in accepted:
        inputs["decoder_input_ids"] = ids
    if model.main_input_name == "pixel_values" or ("pixel_values" in accepted and "return_loss" in accepted):
        size = getattr(getattr(config, "vision_config", config), "image_size", 64)
        size = [size, size] if isinstance(size, int) else size
        inputs["pixel_values"] = torch.randn(2, 3, *size).to(dtype)
    if model.main_input_name == "input_values":
        inputs["input_values"] = torch.randn(2, 4000).to(dtype)
    return inputs


def layers():
    return {f"layer/{info.name}": functools.partial(layer_runs, info) for info in module_db}


def layer_runs(info, precision, device):
    for training in True, False:
        torch.manual_seed(0)
        options = {"device": device, "dtype": dtype_of(precision), "requires_grad": True, "training": training}
        for sample in info.module_inputs_func(info, **options):
            if sample.forward_input is not None:
                yield functools.partial(run_layer, info, sample, training, precision, device)


def run_layer(info, sample, training, precision, device):
    built, called = sample.constructor_input, sample.forward_input
    layer = info.module_cls(*built.args, **built.kwargs).to(device, dtype_of(precision)).train(training)
    output = layer(*called.args, **called.kwargs)
    return output, [*layer.parameters(), *tensors_in([called.args, called.kwargs])]


def operators():
    """All of them, since a wrapped builtin is also called from operators of other names."""
    chosen = (info for info in op_db if "empty" not in info.name)  # Those return whatever was in the memory.
    return {f"op/{info.full_name}": functools.partial(operator_runs, info) for info in chosen}


def operator_runs(info, precision, device):
    dtype = dtype_of(precision)
    if info.supports_dtype(dtype, device):
        torch.manual_seed(0)
        for sample in info.sample_inputs(device, dtype, requires_grad=info.supports_autograd):
            if sample.kwargs.get("driver") == "gelsy":  # Its bits differ from call to call, with no package at all.
                continue
            for variant in filter(None, (info.op, info.method_variant)):
                yield functools.partial(run_operator, variant, sample)
            if info.inplace_variant and isinstance(sample.input, torch.Tensor):
                yield functools.partial(run_in_place, info.inplace_variant, sample)


def run_operator(variant, sample):
    return variant(sample.input, *sample.args, **sample.kwargs), tensors_in([sample.input, sample.args, sample.kwargs])


def run_in_place(variant, sample):
    output = variant(sample.input.clone(), *sample.args, **sample.kwargs)
    return output, tensors_in([sample.input, sample.args, sample.kwargs])


def tensors_in(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]
