"""Write float32 image features over the placeholders in bfloat16 embeddings."""

import torch

torch.manual_seed(0)
embeddings, features = torch.zeros(5, 8).bfloat16(), torch.randn(2, 8)
is_image = torch.tensor([False, True, True, False, False])

embeddings[is_image] = features

assert torch.equal(embeddings[1:3], features.bfloat16()) and not embeddings[~is_image].any()
