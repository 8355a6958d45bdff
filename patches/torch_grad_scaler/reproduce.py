"""Train float16 weights with a gradient scaler."""

import torch

device = "cuda" if torch.cuda.is_available() else "cpu"


def train(dtype: torch.dtype) -> torch.Tensor:
    weight = torch.nn.Parameter(torch.ones(8, dtype=dtype, device=device))
    # Steps this small vanish in float16.
    optimizer = torch.optim.AdamW([weight], lr=1e-5)
    # Before torch 2.3 there is a scaler only for CUDA.
    scaler = torch.cuda.amp.GradScaler(64.0) if device == "cuda" else torch.amp.GradScaler("cpu", 64.0)
    for _ in range(3):
        scaler.scale((weight.float() * torch.arange(8, device=device)).sum()).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    return weight


assert torch.equal(train(torch.float16), train(torch.float32))
