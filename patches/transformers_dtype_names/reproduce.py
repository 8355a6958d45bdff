"""Load a model with a dtype that went through str() into a settings file."""

import tempfile

import torch
from transformers import BertConfig, BertModel

config = BertConfig(vocab_size=32, hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2)
with tempfile.TemporaryDirectory() as folder:
    BertModel(config).save_pretrained(folder)

    got = BertModel.from_pretrained(folder, torch_dtype=str(torch.bfloat16))

    want = BertModel.from_pretrained(folder, torch_dtype=torch.bfloat16)
    assert got.dtype is torch.bfloat16 and got.config.torch_dtype == want.config.torch_dtype
    assert all(torch.equal(a, b) for a, b in zip(got.parameters(), want.parameters()))
