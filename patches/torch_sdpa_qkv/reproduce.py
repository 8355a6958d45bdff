"""Attend in bfloat16 to a cache that was allocated in the default dtype."""

import torch
import torch.nn.functional as F

torch.manual_seed(0)
query, key, value = torch.randn(3, 1, 2, 8, 16).bfloat16()
cache = torch.zeros(2, 1, 2, 8, 16)
cache[0], cache[1] = key, value

got = F.scaled_dot_product_attention(query, cache[0], cache[1])

assert torch.equal(got, F.scaled_dot_product_attention(query, key, value))
