"""Put a new float32 head on a bfloat16 encoder."""

import torch

torch.manual_seed(0)
encoder, head = torch.nn.Linear(8, 8).bfloat16(), torch.nn.Linear(8, 3)
hidden = encoder(torch.randn(4, 8).bfloat16())

got = head(hidden)

assert torch.equal(got, head(hidden.float()))
assert head.weight.dtype is torch.float32
