"""Hide float16 scores with -1e9, in a batch with a row that is all padding."""

import torch

scores = torch.zeros(2, 2, dtype=torch.float16)
padding = torch.tensor([[False, True], [True, True]])
hidden = -1e9

got = scores.masked_fill(padding, hidden).float().softmax(-1)

assert got.tolist() == [[1, 0], [0.5, 0.5]]
