"""Take the loss of bfloat16 logits, with int32 labels and float32 class weights."""

import torch
import torch.nn.functional as F

torch.manual_seed(0)
logits = torch.randn(4, 3).bfloat16()
labels, weights = torch.tensor([0, 2, 1, 2], dtype=torch.int32), torch.tensor([0.37, 1.13, 4.21])

got = torch.nn.CrossEntropyLoss(weights)(logits, labels)

assert torch.equal(got, F.cross_entropy(logits.float(), labels.long(), weights))
