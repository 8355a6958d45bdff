"""Average a float16 loss over 80,000 tokens."""

import torch
import torch.nn.functional as F

torch.manual_seed(0)
logits, labels = torch.randn(80_000, 6).half(), torch.randint(6, (80_000,))

got = F.cross_entropy(logits, labels)

assert torch.equal(got.float(), F.cross_entropy(logits.float(), labels)), "the loss is wrong"
