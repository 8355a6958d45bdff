"""Each function's dtype comes by another way. `fix` has to write what a comment says, and nothing else."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset

torch.manual_seed(0)
rng = np.random.default_rng(0)
net = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 1))


def one_origin():
    x = torch.from_numpy(rng.normal(size=(16, 3)))  # torch.from_numpy(rng.normal(size=(16, 3))).float()
    return (net(x).sum() + (x @ net[0].weight.T).sum()).item()


def several_parents():
    x = torch.from_numpy(rng.normal(size=(16, 3)))
    mean = torch.tensor(rng.normal(size=3))
    z = x - mean  # (x - mean).float()
    return net(z).sum().item() + net(z * 2).sum().item()


def statistics_that_reach_a_loss():
    mean = torch.from_numpy(rng.normal(size=3))  # .float()
    x = torch.randn(16, 3) - mean
    losses = F.binary_cross_entropy_with_logits(net(x) + x, torch.ones(16, 3), reduction="none")
    return losses.mean().item() + net(x * 2).sum().item()


def a_named_dtype():
    mask = torch.ones(4, 4, dtype=torch.long).tril()  # dtype=torch.bool
    q = torch.randn(1, 4, 2)
    return F.scaled_dot_product_attention(q, q, q, mask[None]).sum().item() / (mask.sum(1) - 9).sum().item()


def an_amplified_cast():
    x = torch.from_numpy(rng.uniform(size=(16, 3)) * 1000)
    return net(torch.sin(512 * x)).sum().item()  # torch.sin(512 * x).float()


def another_use():
    x = torch.from_numpy(rng.normal(size=(16, 3)))
    return net(x).sum().item() + x.sum().item()  # net(x.float())


def an_array_that_changes():
    buffer, total = np.zeros((4, 3)), 0
    view = torch.from_numpy(buffer)[None]
    for step in range(3):
        buffer[:] = step
        total += net(view).sum().item()  # net(view.float())
    return total


def amplified_only_later():
    for start in 0, 1.7e9:
        times = torch.from_numpy(start + np.arange(6.0).reshape(2, 3))
        total = net(times - times[0]).sum().item()  # (times - times[0]).float()
    return total


def a_leaf():
    x = torch.tensor(np.ones((1, 3)), requires_grad=True)
    net(x).sum().backward()  # net(x.float())
    return x.grad.sum().item()


def to_tensor(array):
    return torch.from_numpy(array)


def a_helper_with_two_dtypes():
    x, rows = to_tensor(np.ones((4, 3))), to_tensor(np.arange(2))
    return net(x[rows]).sum().item()  # x[rows].float()


class Rows(Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        return np.full(3, index / 8), np.array([index / 3])


def out_of_sight():
    for x, y in DataLoader(Rows(), 4, num_workers=1):
        on_the_device = x.to("cpu")  # x.to("cpu").float()
        loss = F.huber_loss(net(on_the_device) + net(on_the_device * 2), y)  # y.float()
        loss.backward()
    return loss.item()


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix, self.up, self.down = nn.Linear(8, 8), nn.Linear(8, 16), nn.Linear(16, 8)

    def forward(self, x):
        x = x + self.mix(x)
        return x + self.down(self.up(x).relu())


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(10, 8), nn.Linear(8, 10)
        self.blocks, self.positions = nn.ModuleList(Block() for _ in range(3)), torch.randn(6, 8)

    def forward(self, ids):
        x = self.embed(ids) + self.positions  # .to(self.embed.weight.dtype)
        for block in self.blocks:
            x = block(x)
        return self.head(x)


def a_residual_stream():
    return Model().bfloat16()(torch.randint(10, (2, 6))).float().norm().item()


def two_heads():
    backbone, kind, box = nn.Linear(3, 3).bfloat16(), nn.Linear(3, 1), nn.Linear(3, 4)
    features = backbone(torch.ones(2, 3).bfloat16())  # .bfloat16()).float()
    return (kind(features) + box(features)).sum().item()


def apply(layer, x):
    return layer(x)  # x.to(layer.weight.dtype)


def a_line_with_two_dtypes():
    x = torch.randn(4, 3).bfloat16()
    return apply(nn.Linear(3, 3).bfloat16(), x).sum().item() + apply(nn.Linear(3, 3), x).sum().item()


for each in one_origin, several_parents, a_named_dtype, an_amplified_cast, another_use, an_array_that_changes:
    print("RESULT", "float32", each())
print(
    "RESULT", "float32", amplified_only_later() + a_leaf() + a_helper_with_two_dtypes() + statistics_that_reach_a_loss()
)
print("RESULT", "float32", out_of_sight() + two_heads() + a_line_with_two_dtypes())
print("RESULT", "torch.bfloat16", a_residual_stream())
