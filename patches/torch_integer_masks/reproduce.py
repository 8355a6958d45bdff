"""Hide the padding with the integer mask that a tokenizer returns."""

import torch

torch.manual_seed(0)
scores, keep = torch.randn(4), torch.tensor([1, 1, 0, 0])

got = torch.where(keep, scores, -torch.inf)

assert torch.equal(got, torch.where(keep == 1, scores, -torch.inf))
