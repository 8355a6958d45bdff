"""Run DeepSpeed's BLOOM attention on a left-padded batch, with both masks that transformers passes."""

import inspect
import os
from typing import Any
from unittest import mock

os.environ["CUDA_VISIBLE_DEVICES"] = ""

import deepspeed
import torch
from deepspeed.ops.transformer.inference.config import DeepSpeedInferenceConfig
from deepspeed.ops.transformer.inference.ds_attention import BloomSelfAttention


def softmax_stand_in(**given: Any) -> torch.Tensor:
    """Stands in for DeepSpeed's compiled CUDA kernel. All of its attention's Python is the real thing."""
    scores, mask = given["attn_scores"] * given["layer_scale"], given["attn_mask"]
    scores = scores + (mask if mask.dim() == 4 else mask[:, None, None])
    return (scores.masked_fill(future, -torch.inf) if given["triangular"] else scores).softmax(-1)


deepspeed.ops.op_builder.InferenceBuilder.load = lambda *args, **kwargs: mock.Mock()
deepspeed.accelerator.get_accelerator().current_device_name = lambda: "cpu"
config = DeepSpeedInferenceConfig(hidden_size=32, heads=4, bigscience_bloom=True)
if hasattr(config, "invert_mask"):  # As DeepSpeed's BLOOM container sets them.
    config.invert_mask = config.triangular_masking = False
attention = BloomSelfAttention(config)
del attention.softmax_func
attention.softmax_func = softmax_stand_in

torch.manual_seed(0)
qkv = torch.randn(2, 6, 96)
keep = torch.arange(6) >= torch.tensor([[2], [0]])
future = torch.ones(6, 6, dtype=torch.bool).triu(1)
hidden = ~keep[:, None, None] | future
query, key, value = qkv.view(2, 6, 4, 3, 8).permute(3, 0, 2, 1, 4)
weights = (query @ key.mT / attention.norm_factor**2).masked_fill(hidden, -1e30).softmax(-1)
want = (weights @ value).transpose(1, 2).reshape(2, 6, 32)

arguments = dict.fromkeys(inspect.signature(attention.compute_attention).parameters)
for mask in hidden, keep.long():
    arguments.update(qkv_out=qkv, input_mask=mask, alibi=torch.zeros(8, 1, 6))
    got, *_ = attention.compute_attention(**arguments)
    assert torch.allclose(got[keep], want[keep], atol=1e-5), "the attention is not BLOOM's"
