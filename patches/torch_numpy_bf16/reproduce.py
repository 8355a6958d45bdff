"""Hand bfloat16 scores to NumPy."""

import torch

scores = torch.tensor([1e-9, 0.3, 1e6]).bfloat16()

got = scores.numpy()

assert got.dtype == "float32" and got.tolist() == scores.tolist()
