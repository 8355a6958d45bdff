"""Sample from float16 probabilities, of which all but the first ten are 0."""

import torch

torch.manual_seed(0)
probabilities = torch.zeros(50, 150_000, dtype=torch.float16)
probabilities[:, :10] = 0.1

drawn = torch.cat([torch.multinomial(probabilities, 1) for _ in range(20)])

assert drawn.max() < 10, "a token of probability 0 was drawn"
