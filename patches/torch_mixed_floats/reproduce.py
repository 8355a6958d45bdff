"""Keep a float32 moving average of bfloat16 weights."""

import torch

torch.manual_seed(0)
weights = torch.randn(100).bfloat16()
average = torch.zeros(100)

average.lerp_(weights, 0.001)

assert torch.equal(average, torch.zeros(100).lerp_(weights.float(), 0.001))
