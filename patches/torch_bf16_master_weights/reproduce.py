"""Move bfloat16 weights by a hundred steps, each of which is too small for them."""

import torch

weight = torch.nn.Parameter(torch.ones(8, dtype=torch.bfloat16))
optimizer = torch.optim.AdamW([weight], lr=1e-3, weight_decay=0)

for _ in range(100):
    weight.sum().backward()
    optimizer.step()
    optimizer.zero_grad()

assert torch.equal(weight.bfloat16(), torch.full((8,), 0.9).bfloat16()), "the updates were lost"
