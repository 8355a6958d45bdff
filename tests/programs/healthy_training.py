"""Makes infinities on purpose, trains a little, and prints the bits of the result."""

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.Dropout(), nn.Linear(8, 8))
optimizer = torch.optim.AdamW(model.parameters())
for _ in range(3):
    with torch.autocast("cpu", torch.bfloat16):
        scores = model(torch.randn(8, 8))
    weights = scores.float().masked_fill(torch.ones(8, 8).triu(1).bool(), -torch.inf).softmax(-1)
    torch.where(weights > 0, weights.detach().log(), 0.0)
    weights.square().sum().backward()
    optimizer.step()
print([weight.tolist() for weight in model.parameters()], torch.rand(1).item())
