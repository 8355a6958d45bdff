"""Add a default LoRA adapter to a bfloat16 model."""

import adapters
import torch
from transformers import BertConfig, BertModel

torch.manual_seed(0)
config = BertConfig(vocab_size=32, hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2)
model = BertModel(config).bfloat16().eval()
adapters.init(model)
model.add_adapter("task", adapters.LoRAConfig(r=8, alpha=8, init_weights="bert"), set_active=True)
layer = model.encoder.layer[0].attention.self.query
seen = []
layer.register_forward_hook(lambda _, inputs, output: seen.extend([inputs[0], output]))

model(torch.randint(32, (2, 8)))

(x, got), lora = seen, layer.loras["task"]
want = torch.nn.functional.linear(x, layer.weight, layer.bias) + x.float() @ lora.lora_A.T @ lora.lora_B.T
assert lora.lora_A.dtype is torch.float32 and torch.allclose(got.float(), want, atol=2e-3)
