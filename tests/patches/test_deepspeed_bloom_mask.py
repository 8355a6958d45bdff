"""DeepSpeed's attention against the Hugging Face model's own, for the prompt and for a generated token."""

import inspect
from unittest import mock

import pytest
import torch

from helpers import needs

pytestmark = [pytest.mark.patch("deepspeed_bloom_mask"), needs("transformers", "<4.44")]


def softmax_stand_in(attn_scores, attn_mask, alibi, triangular, layer_scale, **rest):
    """Stands in for the compiled CUDA kernel."""
    mask = attn_mask if attn_mask.dim() == 4 else attn_mask[:, None, None]
    scores = attn_scores * layer_scale + alibi.view(*attn_scores.shape[:2], 1, -1) + mask
    future = torch.ones(scores.shape[-2:]).triu(1).bool()
    return (scores.masked_fill(future, -torch.inf) if triangular else scores).softmax(-1)


@pytest.mark.parametrize("pack", [lambda qkv: qkv, lambda qkv: [qkv]], ids=["tensor", "list"])
def test_left_padded_generation(pack, monkeypatch, notices):
    from deepspeed.accelerator import get_accelerator
    from deepspeed.ops.op_builder import InferenceBuilder
    from deepspeed.ops.transformer.inference import config, ds_attention
    from transformers import BloomConfig, BloomModel

    monkeypatch.setattr(InferenceBuilder, "load", lambda self: mock.Mock())
    monkeypatch.setattr(get_accelerator(), "current_device_name", lambda: "cpu")
    attention = ds_attention.BloomSelfAttention(config.DeepSpeedInferenceConfig(hidden_size=32, heads=4))
    del attention.softmax_func
    attention.softmax_func = softmax_stand_in
    arguments = dict.fromkeys(inspect.signature(attention.compute_attention).parameters)

    torch.manual_seed(0)
    model = BloomModel(BloomConfig(vocab_size=64, hidden_size=32, n_layer=1, n_head=4, initializer_range=0.3)).eval()
    layer, seen = model.h[0].self_attention, {}
    layer.register_forward_pre_hook(lambda _, args, kwargs: seen.update(kwargs), with_kwargs=True)
    layer.query_key_value.register_forward_hook(lambda _, args, output: seen.update(qkv=output))
    layer.dense.register_forward_pre_hook(lambda _, args: seen.update(want=args[0]))
    ids, keep = torch.randint(64, (2, 8)), (torch.arange(8) >= torch.tensor([[3], [0]])).long()
    cache = None
    for start, end in (0, 7), (7, 8):
        cache = model(ids[:, start:end], attention_mask=keep[:, :end], past_key_values=cache).past_key_values
        arguments.update(qkv_out=pack(seen["qkv"]), input_mask=seen["attention_mask"], alibi=seen["alibi"])
        got, *arguments["layer_past"] = attention.compute_attention(**arguments)
        real = keep[:, start:end].bool()
        torch.testing.assert_close(got[real], seen["want"][real], atol=1e-5, rtol=1e-5)
    assert len(notices) == 1
