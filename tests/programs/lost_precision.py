"""Faults that raise nothing. With `fixed`, each has the fix by hand that its finding gives.

A comment marks each line that a finding has to name, and `# ROUNDED` one that it has to name as the rounding.
"""

import io
import sys

import torch
from torch import nn

DEVICE, FIXED = sys.argv[1], "fixed" in sys.argv
BF16, HALF = torch.bfloat16, torch.float16
HAS_HALF_KERNELS = torch.__version__ >= "2.3" or DEVICE != "cpu"


def widened(tensor):
    return tensor.float() if FIXED else tensor


def randn(*shape):
    return torch.randn(*shape).to(DEVICE)


def noise_schedule():
    kept = torch.cumprod(1 - torch.linspace(1e-4, 0.02, 1000, device=DEVICE), 0)
    kept = kept if FIXED else kept.bfloat16()  # ROUNDED
    added = (1 - kept[:8, None]).sqrt().bfloat16() * randn(8, 64).bfloat16()  # precision_lost
    added.float().cpu().numpy()
    (kept[:4, None] / (1 - kept[:4, None] + 1e-6) * randn(4, 64)).tolist()


@torch.no_grad()
def preference_margins():
    model = nn.Sequential(nn.Embedding(100, 32), nn.Linear(32, 100)).to(DEVICE, BF16)

    def log_probability(ids):
        each = model(ids[:, :-1]).log_softmax(-1).gather(2, ids[:, 1:, None])
        return widened(each).sum((1, 2))  # ROUNDED

    chosen = torch.randint(100, (16, 128)).to(DEVICE)
    rejected = chosen.index_fill(1, torch.tensor([60], device=DEVICE), 7)
    margins = log_probability(chosen) - log_probability(rejected)  # precision_lost
    margins.tolist(), margins.mean().item(), str(margins)


class Rotary(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("frequencies", 1e4 ** -torch.linspace(0, 1, 32))

    def forward(self, x):
        angles = torch.arange(len(x), device=x.device).float()[:, None] * self.frequencies.float()
        turns = torch.polar(torch.ones_like(angles), angles)  # precision_lost
        return torch.view_as_real(torch.view_as_complex(x.float()) * turns).type_as(x)


def rotary_frequencies():
    model = nn.Sequential(Rotary()).to(DEVICE)
    saved = model[0].frequencies
    model.to(BF16)  # ROUNDED
    if FIXED:
        model[0].frequencies = saved
    model(randn(2048, 32, 2).bfloat16())


class Norm(nn.Module):
    def forward(self, x):
        wide = widened(x)
        mean = wide.mean(-1, keepdim=True)
        variance = wide.square().mean(-1, keepdim=True) - mean.square()  # precision_lost
        return ((wide - mean) / (variance.abs() + 0.01).sqrt()).type_as(x)


def variance_from_two_means():
    model = nn.Sequential(Norm(), nn.Dropout(0.1), nn.Linear(256, 8)).to(DEVICE, BF16)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for _ in range(2):
        loss = model((randn(64, 256) + 20).bfloat16()).float().square().mean()
        loss.backward()
        optimizer.step()
        loss.item()


def running_total():
    total = torch.zeros((), dtype=torch.float32 if FIXED else BF16, device=DEVICE)
    for value in torch.rand(700).to(DEVICE, BF16):
        total += value  # precision_lost
    total.item()


@torch.no_grad()
def total_of_an_evaluation():
    """Some of its terms lose precision by chance, which must not excuse the total."""
    model, total = nn.Linear(8, 4).to(DEVICE, BF16), 0
    for _ in range(900):
        x, labels = randn(4, 8).bfloat16(), torch.randint(4, (4,)).to(DEVICE)
        total += widened(nn.functional.cross_entropy(model(x), labels))  # precision_lost from 2.3
    (total / 900).item()


def accumulated_gradients():
    weight = torch.ones(16, dtype=torch.float32 if FIXED else BF16, device=DEVICE, requires_grad=True)
    for _ in range(700):
        weight.backward(torch.ones_like(weight))  # precision_lost
    torch.optim.SGD([weight], 0.1).step()


def times():
    stamps = [100.3 + 7.1 * each for each in range(200)]
    seconds = torch.tensor(stamps, dtype=torch.float32 if FIXED else BF16)  # ROUNDED
    with torch.inference_mode():
        print(seconds.to(DEVICE).sin().bfloat16())  # precision_lost


def advantages():
    """One term of the sum is truly 0, which must not excuse those that follow from it."""
    values = torch.cat([300 + randn(31) / 5, torch.full((2,), 300.9, device=DEVICE)])
    values = values if FIXED else values.bfloat16()
    changes = values[1:] + 0.2 - values[:-1] - 0.2  # precision_lost
    sums, last = torch.zeros_like(changes), 0
    for step in reversed(range(32)):
        sums[step] = last = changes[step] + 0.9 * last
    sums.tolist()


def distances_on_a_diagonal():
    points = nn.functional.normalize(randn(32, 384))
    near = nn.functional.normalize(points + 0.003 * randn(32, 384))
    cosines = points @ near.T if FIXED else points.bfloat16() @ near.bfloat16().T
    distances = 2 - 2 * cosines  # precision_lost
    distances.diagonal().tolist()


def a_result_that_is_resized():
    readings = (300 + randn(64)).to(torch.float32 if FIXED else BF16)
    torch.sub(readings, 300, out=(centred := readings.new_empty(0)))  # precision_lost
    centred.tolist()


def gradients_without_a_scaler():
    model = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 16)).to(DEVICE)
    optimizer, scaler = torch.optim.Adam(model.parameters()), torch.amp.GradScaler(DEVICE, enabled=FIXED)
    for x in randn(3, 256, 16):
        with torch.autocast(DEVICE, HALF):
            loss = 1e-6 * (model(x).float() - x).square().mean()  # precision_lost from 2.3
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()


def gradients_that_are_applied_by_hand():
    weight = randn(64).requires_grad_()
    loss = 1e-9 * weight.to(BF16 if FIXED else HALF).float().sum()  # precision_lost from 2.3
    loss.backward()
    weight.data = weight.data - 0.1 * weight.grad


def small_logarithm():
    x = (torch.rand(64) * 1e-3).to(DEVICE, HALF)
    torch.save({"gain": (1 + widened(x)).log().half()}, io.BytesIO())  # precision_lost from 2.3


def likelihoods_that_underflow():
    chances = (torch.rand(32, 12) / 5 + 0.1).to(DEVICE, HALF)
    likelihoods = widened(chances).prod(-1)  # precision_lost from 2.3
    likelihoods.float().tolist()


def tiny_differences():
    kept = (1 - torch.rand(64) * 1e-5).to(DEVICE, torch.float32 if FIXED else HALF)
    (1 - kept).tolist()  # precision_lost from 2.3


FAULTS = [noise_schedule, preference_margins, rotary_frequencies, variance_from_two_means, running_total, times]
FAULTS += [accumulated_gradients, advantages, distances_on_a_diagonal, a_result_that_is_resized]
for fault in FAULTS + HAS_HALF_KERNELS * [
    total_of_an_evaluation,
    likelihoods_that_underflow,
    tiny_differences,
    gradients_without_a_scaler,
    gradients_that_are_applied_by_hand,
    small_logarithm,
]:
    torch.manual_seed(0)
    fault()
