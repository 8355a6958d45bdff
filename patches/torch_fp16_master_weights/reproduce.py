"""Step float16 weights with plain AdamW."""

import torch


def train(dtype: torch.dtype) -> torch.Tensor:
    weight = torch.nn.Parameter(torch.ones(8, dtype=dtype))
    optimizer = torch.optim.AdamW([weight])
    for _ in range(3):
        (weight.float().sum() * 2**-14).backward()
        optimizer.step()
        optimizer.zero_grad()
    return weight


got = train(torch.float16)

assert got.isfinite().all(), "the weights are no longer finite"
assert torch.equal(got, train(torch.float32))
