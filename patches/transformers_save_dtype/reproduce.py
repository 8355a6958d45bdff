"""Save a model, then allocate a buffer in its config's dtype."""

import tempfile
from pathlib import Path

import torch
from transformers import BertConfig, BertModel

config = BertConfig(vocab_size=32, hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2)
model = BertModel(config)
model.config.torch_dtype = torch.bfloat16  # The dtype to compute in, over float32 master weights.
with tempfile.TemporaryDirectory() as folder:
    model.save_pretrained(folder)

    buffer = torch.zeros(2, dtype=model.config.torch_dtype)

    assert buffer.dtype is torch.bfloat16
    assert 'dtype": "float32"' in Path(folder, "config.json").read_text()
