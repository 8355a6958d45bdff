import copy
import functools
import itertools
import tempfile

import pytest
from ranks import notices, on_two_ranks

# isort: split
import bitsandbytes as bnb
import torch
from accelerate import Accelerator, DistributedType, FullyShardedDataParallelPlugin, PartialState
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict, prepare_model_for_kbit_training
from peft.utils.other import fsdp_auto_wrap_policy
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import MixedPrecision
from torch.distributed.fsdp.wrap import transformer_auto_wrap_policy
from transformers import BitsAndBytesConfig, LlamaConfig, LlamaForCausalLM
from transformers.models.llama.modeling_llama import LlamaDecoderLayer

from dtype_autofix.output.notices import forget

BF16, CPU = torch.bfloat16, torch.device("cpu")
BLOCKS = functools.partial(transformer_auto_wrap_policy, transformer_layer_cls={LlamaDecoderLayer})


def quantized(folder, dtype=BF16, **storage):
    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=BF16, **storage)
    return LlamaForCausalLM.from_pretrained(folder, dtype=dtype, device_map="cpu", quantization_config=config)


def with_lora(model, float32=True):
    torch.manual_seed(1)
    config = LoraConfig(r=4, target_modules=["q_proj", "v_proj"])
    return get_peft_model(model, config, autocast_adapter_dtype=float32).train()


def shard(model, policy=None, **options):
    return FSDP(model, auto_wrap_policy=policy or fsdp_auto_wrap_policy(model), device_id=CPU, **options)


def adamw(model):
    return torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], lr=1e-2)


def train(model, optimizer=None, autocast=False):
    optimizer, losses = optimizer or adamw(model), []
    tokens = torch.randint(64, (2, 8), generator=torch.Generator().manual_seed(torch.distributed.get_rank()))
    for _ in range(3):
        with torch.autocast("cpu", BF16, enabled=autocast):
            loss = model(input_ids=tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    assert losses[2] < losses[0]
    return losses


def size(model):
    return sum(weight.numel() * weight.element_size() for weight in model.parameters())


def packed_bytes(model):
    layers = [layer for layer in model.modules() if isinstance(layer, bnb.nn.Linear4bit)]
    with FSDP.summon_full_params(model, writeback=False):
        return torch.cat([layer.weight.data.flatten().view(torch.uint8) for layer in layers])


def check_against_hand_configured(folder, original_params):
    by_hand = shard(with_lora(quantized(folder, bnb_4bit_quant_storage=BF16)), use_orig_params=original_params)
    want = train(by_hand)
    assert not notices
    pre_quantized = LlamaForCausalLM.from_pretrained(f"{folder}/4bit", device_map="cpu")
    for base, policy in (quantized(folder), None), (quantized(folder), BLOCKS), (pre_quantized, None):
        before = packed_bytes(base)
        model = shard(with_lora(base), policy, use_orig_params=original_params)
        assert train(model) == want and size(model) == size(by_hand)
        assert torch.equal(packed_bytes(model), before)
    adapters = (get_peft_model_state_dict(each.module, each.state_dict()) for each in (model, by_hand))
    torch.testing.assert_close(*adapters, rtol=0, atol=0)


def check_resuming(folder, original_params):
    first, second = (shard(with_lora(quantized(folder)), BLOCKS, use_orig_params=original_params) for _ in range(2))
    optimizer, resumed = adamw(first), adamw(second)
    train(first, optimizer)
    adapter = {name: value.clone() for name, value in first.state_dict().items() if "lora_" in name}
    second.load_state_dict(adapter, strict=False)
    resumed.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    assert train(second, resumed) == train(first, optimizer)


def check_mixed_precision(folder, original_params):
    """Storage that mixed precision would cast: float32 after kbit preparation, and float16 by the user's choice."""
    builders = [
        lambda: prepare_model_for_kbit_training(quantized(folder), use_gradient_checkpointing=False),
        lambda: quantized(folder, torch.float16, bnb_4bit_quant_storage=torch.float16),
    ]
    for build in builders:
        options = {"mixed_precision": MixedPrecision(param_dtype=BF16), "use_orig_params": original_params}
        reference, model = with_lora(build()), with_lora(build())
        packed = [weight for weight in reference.parameters() if isinstance(weight, bnb.nn.Params4bit)]
        before, model = packed_bytes(model), shard(model, **options)
        assert train(model, autocast=True) == train(shard(reference, ignored_states=packed, **options), autocast=True)
        assert torch.equal(packed_bytes(model), before)


def check_refusals():
    for layer, advice in (
        (bnb.nn.Linear8bitLt(8, 8, has_fp16_weights=False), "8-bit"),
        (bnb.nn.Linear4bit(3, 2), "divide"),
    ):
        with pytest.raises(ValueError) as caught:
            FSDP(torch.nn.Sequential(layer.to("cpu").requires_grad_(False)), device_id=CPU)
        assert advice in caught.value.__notes__[0]


def check_ranks_on_meta(rank):
    """With cpu_ram_efficient_loading, only rank 0 has the values, and the others get them from it."""

    def materialize(module):
        for name, weight in module._parameters.items():
            if weight is not None and weight.is_meta:
                module._parameters[name] = torch.nn.Parameter(torch.zeros(weight.shape, dtype=weight.dtype), False)

    for storage, precision in (torch.uint8, None), (torch.float32, MixedPrecision(param_dtype=BF16)):
        layer = bnb.nn.Linear4bit(64, 64, bias=False, quant_storage=storage).to("cpu")
        if rank:
            layer.weight = bnb.nn.Params4bit(layer.weight.data.to("meta"), False, **vars(layer.weight))
        model = torch.nn.Sequential(layer, torch.nn.LayerNorm(64)).requires_grad_(False)
        model = FSDP(model, device_id=CPU, mixed_precision=precision, param_init_fn=materialize)
        units = [(unit._flat_param.dtype, unit._flat_param.numel()) for unit in FSDP.fsdp_modules(model)]
        torch.distributed.all_gather_object(by_rank := [None, None], units)
        assert by_rank[0] == by_rank[1] and len(units) == (2 if precision else 1)


def check_upcasts(folder):
    def sharing_a_flat_parameter():
        return with_lora(quantized(folder, bnb_4bit_quant_storage=BF16), float32=False)

    precision = MixedPrecision(param_dtype=BF16)
    forget()
    notices.clear()
    train(shard(sharing_a_flat_parameter(), BLOCKS, use_orig_params=True, mixed_precision=precision))
    assert not notices

    model = shard(sharing_a_flat_parameter(), BLOCKS, use_orig_params=True, mixed_precision=precision)
    for unit in FSDP.fsdp_modules(model):
        unit._flat_param.data = unit._flat_param.data.float()
    model(input_ids=torch.ones(1, 2, dtype=torch.int64))
    assert len(notices) == 1 and "corrupts" in notices[0]

    model = shard(with_lora(quantized(folder)), BLOCKS, use_orig_params=True)
    for unit in FSDP.fsdp_modules(model):
        unit._flat_param.data = unit._flat_param.data.double()
    with pytest.raises(RuntimeError, match="corrupts"):
        model(input_ids=torch.ones(1, 2, dtype=torch.int64))

    # accelerate picks FSDP only on a GPU, so it is told to.
    accelerator = Accelerator(cpu=True, mixed_precision="bf16")
    accelerator.state.distributed_type = PartialState().distributed_type = DistributedType.FSDP
    accelerator.state.device = PartialState().device = CPU
    accelerator.state.fsdp_plugin = FullyShardedDataParallelPlugin(
        fsdp_version=1, use_orig_params=True, auto_wrap_policy=BLOCKS, mixed_precision_policy=precision
    )
    for model in sharing_a_flat_parameter(), with_lora(quantized(folder)):
        before, model = packed_bytes(model), accelerator.prepare_model(model)
        assert isinstance(model, FSDP)
        train(model)
        assert torch.equal(packed_bytes(model), before)


def work(rank, folders):
    for folder, original_params in itertools.product(folders, (False, True)):
        notices.clear()
        check_against_hand_configured(folder, original_params)
        check_resuming(folder, original_params)
        check_mixed_precision(folder, original_params)
    check_refusals()
    check_ranks_on_meta(rank)
    check_upcasts(folders[0])


with tempfile.TemporaryDirectory() as plain, tempfile.TemporaryDirectory() as biased:
    for folder in plain, biased:
        torch.manual_seed(0)
        sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
        llama = LlamaForCausalLM(LlamaConfig(vocab_size=64, attention_bias=folder == biased, **sizes))
        for name, weight in llama.named_parameters():
            if name.endswith("bias"):
                torch.nn.init.normal_(weight, std=0.1)
        llama.save_pretrained(folder)
        quantized(folder).save_pretrained(f"{folder}/4bit")
    on_two_ranks(work, (plain, biased))
