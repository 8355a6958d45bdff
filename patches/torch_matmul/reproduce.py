"""Score bfloat16 queries against a float32 index."""

import torch

torch.manual_seed(0)
queries, index = torch.randn(3, 16).bfloat16(), torch.randn(50, 16)

got = queries @ index.T

assert torch.equal(got, queries.float() @ index.T)
