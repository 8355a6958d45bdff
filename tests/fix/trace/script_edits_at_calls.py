"""One fault on each line that calls `show`. The comment is what `fix` and the notice have to write there."""

import types

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
WIDE, IDS = torch.randn(4, 4), torch.tensor([0, 1, 3, 2])
HALF, MASK = WIDE.bfloat16(), torch.ones(4, 4, dtype=torch.long).tril()
print(WIDE.dtype, HALF.dtype, MASK.dtype, IDS.dtype)  # This keeps the edits from moving up here.


def show(result):
    numbers = torch.tensor(result.tolist(), dtype=torch.float64)
    print("RESULT", result.dtype, numbers.clamp(min=-1e4).abs().sum().item())


def apply(layer, *args):
    return layer(*args)


head, wide_head = nn.Linear(4, 2).bfloat16(), nn.Linear(4, 2)
q, parts, batch, scores = HALF[None], [HALF, HALF], {"input": WIDE}, WIDE.half()
cell, state = nn.GRUCell(4, 4), HALF
attention = nn.MultiheadAttention(4, 2)
padding = torch.tensor([[0, 0, -1e300, -1e300]], dtype=torch.float64)
stack = nn.ModuleList([nn.Linear(4, 4), nn.Linear(4, 4)]).bfloat16()
settings = types.SimpleNamespace(loss=F.cross_entropy)
criterion = nn.CrossEntropyLoss(torch.tensor([1.0, 2, 3, 4]))

show((IDS == 1).mean())  # (IDS == 1).float().mean()
show((IDS + 2**40).std())  # (IDS + 2**40).double().std().float()
show(torch.einsum("ij,jk->ik", HALF, WIDE))  # HALF.float(), WIDE
show(-HALF @ WIDE + 1)  # (-HALF).float() @ WIDE + 1
show(torch.where(MASK, WIDE, 0))  # MASK.bool(), WIDE
show(scores.masked_fill(MASK == 0, -1e9))  # torch.finfo(scores.dtype).min
show(torch.full((2,), -1e9, dtype=scores.dtype))  # torch.finfo(scores.dtype).min
show(F.avg_pool3d(q[None], 1))  # F.avg_pool3d(q[None].float(), 1).to(q.dtype)
show(torch.linalg.det(HALF))  # det(HALF.float())
show(HALF.numpy())  # HALF.float().numpy()
show(np.asarray(HALF.detach()))  # HALF.detach().float()
show(np.concatenate(parts))  # [each.float() for each in parts]
show(IDS.clone().clamp_(0, 2.0))  # int(2.0)
show(torch.zeros(4, 4).index_add_(0, IDS, HALF))  # IDS, HALF.float()
show(cell(HALF, state))  # cell(HALF.float(), state.float())
show(attention(HALF, HALF + 1, value=HALF)[0])  # (HALF.float(), (HALF + 1).float(), value=HALF.float())
show(F.scaled_dot_product_attention(q, q, q, padding))  # padding.clamp(min=torch.finfo(q.dtype).min).to(q.dtype)
show(F.scaled_dot_product_attention(WIDE[None], q, q, attn_mask=MASK))  # .to(q.dtype), q, q, attn_mask=MASK.bool()
show(F.binary_cross_entropy_with_logits(WIDE, MASK))  # WIDE, MASK.float()
show(criterion(wide_head(HALF).repeat(1, 2), IDS.short()))  # wide_head(HALF.float()).repeat(1, 2), IDS.
show(settings.loss(WIDE, IDS.short()))  # settings.loss(WIDE, IDS.
show(torch.stack([head(row) for row in WIDE]))  # head(row.to(head.weight.dtype))
show(head(**batch))  # **dict(batch, input=batch["input"].to(head.weight.dtype))
show(apply(head, WIDE))  # apply(head, WIDE.to(head.weight.dtype))
for layer in stack:
    show(layer(WIDE))  # layer(WIDE.to(stack[0].weight.dtype))
