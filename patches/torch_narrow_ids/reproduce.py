"""Look up token ids that were stored as int16."""

import torch

torch.manual_seed(0)
embedding, ids = torch.nn.Embedding(32000, 4), torch.tensor([3, 31999, 17], dtype=torch.int16)

got = embedding(ids)

assert torch.equal(got, embedding(ids.long()))
