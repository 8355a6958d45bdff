"""Fine-tune bfloat16 weights at a small learning rate."""

import logging.handlers

import torch

notices = logging.handlers.BufferingHandler(capacity=10)
logging.basicConfig(handlers=[notices, logging.StreamHandler()], format="%(message)s")
torch.manual_seed(0)
model = torch.nn.Linear(64, 64).bfloat16()
start, x = model.weight.detach().clone(), torch.randn(8, 64).to(model.weight.dtype)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)

for _ in range(12):
    model(x).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()

assert (model.weight != start).float().mean() > 0.5 or notices.buffer, "the updates were lost without a warning"
