"""Find the distances between bfloat16 embeddings."""

import torch

torch.manual_seed(0)
embeddings = torch.randn(6, 16).bfloat16()

got = torch.cdist(embeddings, embeddings)

assert torch.equal(got, torch.cdist(embeddings.float(), embeddings.float()))
