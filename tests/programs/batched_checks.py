"""Takes the CPU for a device whose checks are batched, and counts how often diagnose waits for it."""

import sys

import torch
from torch import nn

from dtype_autofix.diagnose import batches

DEVICE = sys.argv[1]
if DEVICE == "cpu":
    batches.can_wait_in_a_batch = lambda number: True
waits, item = [], torch.Tensor.item
torch.Tensor.item = lambda tensor: waits.append(1) or item(tensor)

torch.manual_seed(0)
model = nn.Sequential(*(nn.Linear(8, 8) for _ in range(8))).to(DEVICE)
optimizer, x = torch.optim.SGD(model.parameters(), 0.01), torch.randn(4, 8, device=DEVICE)
total = torch.zeros(16, dtype=torch.bfloat16, device=DEVICE)
for step in range(320):
    with torch.autocast(DEVICE, torch.bfloat16):
        output = model(x).float()
    scale = torch.full((4, 1), float(step < 319), device=DEVICE)
    loss = (output * (scale / scale)).square().mean()  # nan
    loss.backward()
    optimizer.step()
    total += 1  # updates_lost
    if step in (0, 100):
        print(len(waits))
        waits.clear()
