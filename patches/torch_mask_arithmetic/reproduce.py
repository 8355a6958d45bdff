"""Invert a comparison with 1 - mask, and use the result as an index."""

import torch

ids = torch.tensor([4, 9, 2, 0, 0])

got = ids[1 - (ids == 0)]

assert got.tolist() == [4, 9, 2]
