"""Clamp a detector's grid cells by a size that is held in a float tensor."""

import torch

size, columns = torch.tensor([20.0, 15.0]), torch.tensor([3, 20, -1])

columns.clamp_(0, size[0] - 1)

assert columns.tolist() == [3, 19, 0]
