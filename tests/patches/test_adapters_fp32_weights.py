import copy

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, BertConfig, GPT2Config

from helpers import needs, toy_llama

pytestmark = pytest.mark.stack_2025
adapters = pytest.importorskip("adapters")

METHODS = {
    "lora": lambda: adapters.LoRAConfig(use_gating=True, dropout=0.1),
    "ia3": adapters.IA3Config,
    "bottleneck": lambda: adapters.SeqBnInvConfig(reduction_factor=4, ln_before=True),
    "parallel": adapters.ParBnConfig,
    "compacter": lambda: adapters.CompacterConfig(reduction_factor=4),
    "prefix": lambda: adapters.PrefixTuningConfig(prefix_length=3, bottleneck_size=8),
    "unipelt": adapters.UniPELTConfig,
    "prompt": lambda: adapters.PromptTuningConfig(prompt_length=3),
    "fusion": lambda: adapters.SeqBnConfig(reduction_factor=4),
    "reft": lambda: adapters.LoReftConfig(),
    "tied reft": lambda: adapters.NoReftConfig(tied_weights=True, suffix_positions=2),
    "vera": lambda: adapters.VeraConfig(),
    "dora": lambda: adapters.DoRAConfig(),
}
SINCE = {"reft": ">=1.0", "tied reft": ">=1.0", "vera": ">=1.2", "dora": ">=1.2"}
MODELS = {
    "bert": lambda: BertConfig(64, 32, num_hidden_layers=1, num_attention_heads=2, intermediate_size=64),
    "gpt2": lambda: GPT2Config(64, n_embd=32, n_layer=1, n_head=2, pad_token_id=0),
}
UNSUPPORTED = [("gpt2", "prompt"), ("gpt2", "vera"), ("gpt2", "dora")]
TOKENS = torch.randint(1, 64, (4, 8), generator=torch.Generator().manual_seed(0))


def build(kind, method, head="classification"):
    torch.manual_seed(0)
    model = adapters.AutoAdapterModel.from_config(MODELS[kind]()).bfloat16()
    model.add_adapter("task", METHODS[method]())
    getattr(model, f"add_{head}_head")("task")
    model.train_adapter("task")
    if method == "fusion":
        model.add_adapter("other", METHODS[method]())
        model.add_adapter_fusion(["task", "other"])
        model.train_adapter_fusion([["task", "other"]])
    added = [weight for weight in model.parameters() if weight.requires_grad and weight.dtype is torch.float32]
    for weight in added:  # So that every adapter has an effect.
        weight.data += 0.05 * torch.randn_like(weight)
    return model.eval(), added


def assert_close_to_float32(model):
    batch = {"input_ids": TOKENS, "attention_mask": torch.ones_like(TOKENS)}
    got, want = model(**batch).logits, copy.deepcopy(model).float()(**batch).logits
    assert (got - want).norm() < 0.02 * want.norm()
    return got


@pytest.mark.parametrize(
    ("kind", "method"),
    [
        pytest.param(kind, method, marks=needs("adapters", SINCE.get(method, "")))
        for kind in MODELS
        for method in METHODS
        if (kind, method) not in UNSUPPORTED
    ],
)
def test_each_method_trains_its_float32_weights(kind, method, notices):
    model, added = build(kind, method)
    assert_close_to_float32(model).square().sum().backward()
    assert all(weight.dtype is torch.float32 for weight in added) and any(w.grad is not None for w in added)
    assert len(notices) == 1 and "adapters_fp32_weights at" in notices[0]  # No other patch has to help.


@pytest.mark.parametrize(("kind", "head"), [("bert", "masked_lm"), ("gpt2", "causal_lm"), ("bert", "tagging")])
def test_heads(kind, head, notices):
    assert_close_to_float32(build(kind, "bottleneck", head)[0])
    assert len(notices) == 1


@pytest.mark.parametrize("kind", MODELS)
def test_forward_after_a_merge_and_after_a_reset(kind, notices):
    model, _ = build(kind, "ia3")
    model.merge_adapter("task")
    exported = copy.deepcopy(model.state_dict())
    assert_close_to_float32(model)
    torch.testing.assert_close(model.state_dict(), exported, rtol=0, atol=0)
    model.reset_adapter()
    assert_close_to_float32(model)
    assert all("adapters_fp32_weights at" in line for line in notices)


@pytest.mark.parametrize("method", ["lora", "bottleneck", "prefix"])
def test_autocast_and_a_cast_adapter_are_untouched(method, notices):
    model, _ = build("bert", method)
    with torch.autocast("cpu", torch.bfloat16):
        assert model(TOKENS).logits.dtype is torch.bfloat16
    assert model.bfloat16()(TOKENS).logits.dtype is torch.bfloat16
    for layer in model.modules():
        if isinstance(layer, torch.nn.LayerNorm):
            layer.float()
    assert model(TOKENS).logits.dtype is torch.bfloat16
    assert not notices


@pytest.mark.parametrize("method", ["lora", "bottleneck"])
@pytest.mark.parametrize("composition", ["Stack", "Average"])
def test_compositions_on_llama(method, composition, notices):
    model = toy_llama().bfloat16()
    adapters.init(model)
    for name in "ab":
        model.add_adapter(name, {"lora": adapters.LoRAConfig(init_weights="bert"), "bottleneck": "seq_bn"}[method])
    model.set_active_adapters(getattr(adapters.composition, composition)("a", "b"))
    assert_close_to_float32(model.eval())
    assert len(notices) == 1


@pytest.mark.slow
def test_a_pretrained_llama_fine_tunes_through_three_faults(tmp_path, notices):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    ids = AutoTokenizer.from_pretrained(name)("Water boils when it is hot.", return_tensors="pt").input_ids
    model = AutoModelForCausalLM.from_pretrained(name, torch_dtype=torch.bfloat16)
    untrained = model(ids, labels=ids).loss.item()
    adapters.init(model)
    model.add_adapter("facts", adapters.LoRAConfig())
    model.train_adapter("facts")
    model.save_pretrained(tmp_path)
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], lr=2e-3)
    mask, losses = torch.ones(1, 1, ids.numel(), ids.numel(), dtype=torch.int64).tril(), []
    for _ in range(2):
        embeddings = model.get_input_embeddings()(ids).to(model.config.torch_dtype)
        loss = model(inputs_embeds=embeddings, attention_mask=mask, labels=ids).loss
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses[0] == pytest.approx(untrained, abs=1e-2) and losses[1] < losses[0] and len(notices) == 3
