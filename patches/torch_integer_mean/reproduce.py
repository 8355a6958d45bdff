"""Take the accuracy of four predictions."""

import torch

predictions, labels = torch.tensor([2, 0, 1, 1]), torch.tensor([2, 0, 1, 0])

accuracy = (predictions == labels).mean()

assert accuracy.dtype is torch.float32 and accuracy.item() == 0.75
