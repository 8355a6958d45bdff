"""Hand attention a tokenizer's mask of ones and zeros, for a left-padded batch."""

import torch
import torch.nn.functional as F

torch.manual_seed(0)
query, key, value = (torch.randn(1, 2, 32, 16, requires_grad=True) for _ in range(3))
mask = torch.ones(32, 32, dtype=torch.int64).tril()
mask[:, :3] = 0

got = F.scaled_dot_product_attention(query, key, value, attn_mask=mask)

want = (query @ key.mT / 4).masked_fill(mask == 0, -1e30).softmax(-1) @ value
torch.testing.assert_close(got[:, :, 3:], want[:, :, 3:])
got[:, :, 3:].sum().backward()
assert query.grad is not None and query.grad.isfinite().all()
