"""Faults of each kind that diagnose finds. A comment marks each line that a finding has to name."""

import threading

import numpy as np
import torch
from torch import nn

HALF, BF16 = torch.float16, torch.bfloat16


def large():
    return torch.full((4,), 300.0).half()  # dtype_origin before 2.1


def in_a_thread():
    def work():
        large().float().mul(300).half()  # overflow

    (thread := threading.Thread(target=work)).start()
    thread.join()


def overflows():
    x = large()
    x * x.pow(2).mean().rsqrt()  # overflow
    torch.mul(x, x, out=x)  # overflow
    torch.tensor([1e5, 2.0], dtype=HALF)  # overflow
    large().index_put_((torch.zeros(2).long(),), torch.tensor(6e4).half(), accumulate=True)  # overflow


def in_backward():
    weight = torch.full((4,), 1e-3, dtype=HALF, requires_grad=True)
    product = weight * large()  # overflow from 2.1
    (product.float() * 300).sum().backward()  # overflow before 2.1


def running_variance():
    if torch.__version__ < "2.3":  # It has no float16 norm on the CPU.
        return
    nn.BatchNorm1d(1).half()(torch.tensor([[2e3], [-2e3]]).half())  # overflow from 2.3


def epsilons():
    x = torch.tensor([[0.0, 0], [1, 2]]).half()
    y = x / (x.sum(1, keepdim=True) + 1e-8)  # zero_constant
    y.mean().item(), y[1].sum().item()
    eps = torch.tensor(1e-8, dtype=HALF)  # zero_constant
    (x / (x + eps)).sum().item()


def no_fault_of_the_dtype():
    (torch.zeros(2) / torch.zeros(2)).sum().item()  # nan


def small_integers():
    with torch.inference_mode():
        torch.full((8, 8), 10, dtype=torch.uint8) - torch.full((8, 8), 20, dtype=torch.uint8)  # integers_wrapped
    (torch.zeros(2, dtype=torch.uint8) - 128).float()  # integers_wrapped


def positions():
    torch.arange(2048).bfloat16()  # whole_numbers_rounded
    torch.tensor(range(1000), dtype=BF16)  # whole_numbers_rounded
    torch.linspace(0, 999, 1000, dtype=BF16)  # whole_numbers_rounded


def averages():
    torch.manual_seed(0)
    first, second, weight = torch.rand(64).bfloat16() + 1, torch.rand(64).bfloat16() + 1, torch.rand(64) + 2
    for _ in range(20):
        first.lerp_(weight.bfloat16(), 0.001)  # updates_lost
        second.copy_(second * 0.999 + weight * 0.001)  # updates_lost


class Masters(torch.optim.Optimizer):
    def __init__(self, weights):
        super().__init__(weights, {})

    def step(self):
        for weight in self.param_groups[0]["params"]:
            self.state[weight].setdefault("master", weight.detach().float() + 1e-4)


def resume():
    weights = [nn.Parameter(torch.ones(4).bfloat16())]
    old, new = Masters(weights), Masters(weights)
    old.step()
    new.load_state_dict(old.state_dict())  # updates_lost
    new.step()


class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return 2

    def __getitem__(self, index):
        return np.ones(4)  # dtype_origin


def origins():
    features = torch.from_numpy(np.ones((2, 4)))  # dtype_origin
    nn.Linear(4, 2)(features * 2)
    features = torch.frombuffer(bytearray(32), dtype=torch.float64)  # dtype_origin
    nn.Linear(4, 2)(features)
    for batch in torch.utils.data.DataLoader(Rows() + Rows(), 4, num_workers=1):
        nn.Linear(4, 2)(batch)


def weights_without_gradients():
    layer, x = nn.Linear(2, 2), torch.ones(1, 2)
    with torch.autocast("cpu", BF16):
        with torch.no_grad():
            layer(x)
        layer(x)  # no_gradient before 2.5


def after_compiled_code():
    torch.compile(lambda x: x * 300, backend="eager")(large())
    large() * 300  # overflow


if __name__ == "__main__":
    for fault in in_a_thread, overflows, in_backward, running_variance, epsilons, no_fault_of_the_dtype:
        fault()
    for fault in small_integers, positions, averages, resume, origins, weights_without_gradients, after_compiled_code:
        fault()
