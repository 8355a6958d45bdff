"""Put a whole training loop inside one autocast block."""

import torch


def train() -> float:
    torch.manual_seed(0)
    model, x = torch.nn.Linear(8, 1), torch.randn(64, 8)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(20):
        with torch.autocast("cpu", torch.bfloat16):
            loss = (model(x).float() - x.sum(1, keepdim=True)).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return loss.item()


with torch.autocast("cpu", torch.bfloat16):
    got = train()

assert got == train(), "the model did not learn"
