"""Faults that only `--precision` finds.

A comment marks each line that a finding has to name, and `# ROUNDED` one that it has to name as the rounding.
"""

import io

import pytest
import torch
from torch import nn

from dtype_autofix.diagnosis import reads
from helpers import has, needs
from support.findings import diagnosed, found_in, lines_marked, marked_in

BF16, HALF = torch.bfloat16, torch.float16


class Run:
    device = "cpu"
    is_fixed = False
    """Whether each program has the fix by hand that its finding gives."""


def widened(tensor):
    return tensor.float() if Run.is_fixed else tensor


def randn(*shape):
    return torch.randn(*shape).to(Run.device)


def noise_schedule():
    kept = torch.cumprod(1 - torch.linspace(1e-4, 0.02, 1000, device=Run.device), 0)
    kept = kept if Run.is_fixed else kept.bfloat16()  # ROUNDED
    added = (1 - kept[:8, None]).sqrt().bfloat16() * randn(8, 64).bfloat16()  # precision_lost
    added.float().cpu().numpy()
    (kept[:4, None] / (1 - kept[:4, None] + 1e-6) * randn(4, 64)).tolist()


@torch.no_grad()
def preference_margins():
    model = nn.Sequential(nn.Embedding(100, 32), nn.Linear(32, 100)).to(Run.device, BF16)

    def log_probability(ids):
        each = model(ids[:, :-1]).log_softmax(-1).gather(2, ids[:, 1:, None])
        return widened(each).sum((1, 2))  # ROUNDED

    chosen = torch.randint(100, (16, 128)).to(Run.device)
    rejected = chosen.index_fill(1, torch.tensor([60], device=Run.device), 7)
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
    model = nn.Sequential(Rotary()).to(Run.device)
    saved = model[0].frequencies
    model.to(BF16)  # ROUNDED
    if Run.is_fixed:
        model[0].frequencies = saved
    model(randn(2048, 32, 2).bfloat16())


class Norm(nn.Module):
    def forward(self, x):
        wide = widened(x)
        mean = wide.mean(-1, keepdim=True)
        variance = wide.square().mean(-1, keepdim=True) - mean.square()  # precision_lost
        return ((wide - mean) / (variance.abs() + 0.01).sqrt()).type_as(x)


def variance_from_two_means():
    model = nn.Sequential(Norm(), nn.Dropout(0.1), nn.Linear(256, 8)).to(Run.device, BF16)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for _ in range(2):
        loss = model((randn(64, 256) + 20).bfloat16()).float().square().mean()
        loss.backward()
        optimizer.step()
        loss.item()


def running_total():
    total = torch.zeros((), dtype=torch.float32 if Run.is_fixed else BF16, device=Run.device)
    for value in torch.rand(700).to(Run.device, BF16):
        total += value  # precision_lost
    total.item()


@torch.no_grad()
def total_of_an_evaluation():
    """Some of its terms lose precision by chance, which must not excuse the total."""
    model, total = nn.Linear(8, 4).to(Run.device, BF16), 0
    for _ in range(900):
        x, labels = randn(4, 8).bfloat16(), torch.randint(4, (4,)).to(Run.device)
        total += widened(nn.functional.cross_entropy(model(x), labels))  # precision_lost from 2.3
    (total / 900).item()


def accumulated_gradients():
    weight = torch.ones(16, dtype=torch.float32 if Run.is_fixed else BF16, device=Run.device, requires_grad=True)
    for _ in range(700):
        weight.backward(torch.ones_like(weight))  # precision_lost
    torch.optim.SGD([weight], 0.1).step()


def times():
    stamps = [100.3 + 7.1 * each for each in range(200)]
    seconds = torch.tensor(stamps, dtype=torch.float32 if Run.is_fixed else BF16)  # ROUNDED
    with torch.inference_mode():
        print(seconds.to(Run.device).sin().bfloat16())  # precision_lost


def advantages():
    """One term of the sum is truly 0, which must not excuse those that follow from it."""
    values = torch.cat([300 + randn(31) / 5, torch.full((2,), 300.9, device=Run.device)])
    values = values if Run.is_fixed else values.bfloat16()
    changes = values[1:] + 0.2 - values[:-1] - 0.2  # precision_lost
    sums, last = torch.zeros_like(changes), 0
    for step in reversed(range(32)):
        sums[step] = last = changes[step] + 0.9 * last
    sums.tolist()


def distances_on_a_diagonal():
    points = nn.functional.normalize(randn(32, 384))
    near = nn.functional.normalize(points + 0.003 * randn(32, 384))
    cosines = points @ near.T if Run.is_fixed else points.bfloat16() @ near.bfloat16().T
    distances = 2 - 2 * cosines  # precision_lost
    distances.diagonal().tolist()


def a_result_that_is_resized():
    readings = (300 + randn(64)).to(torch.float32 if Run.is_fixed else BF16)
    torch.sub(readings, 300, out=(centred := readings.new_empty(0)))  # precision_lost
    centred.tolist()


def gradients_without_a_scaler():
    model = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 16)).to(Run.device)
    optimizer, scaler = torch.optim.Adam(model.parameters()), torch.amp.GradScaler(Run.device, enabled=Run.is_fixed)
    for x in randn(3, 256, 16):
        with torch.autocast(Run.device, HALF):
            loss = 1e-6 * (model(x).float() - x).square().mean()  # precision_lost from 2.3
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()


def gradients_that_are_applied_by_hand():
    weight = randn(64).requires_grad_()
    loss = 1e-9 * weight.to(BF16 if Run.is_fixed else HALF).float().sum()  # precision_lost from 2.3
    loss.backward()
    weight.data = weight.data - 0.1 * weight.grad


def small_logarithm():
    x = (torch.rand(64) * 1e-3).to(Run.device, HALF)
    torch.save({"gain": (1 + widened(x)).log().half()}, io.BytesIO())  # precision_lost from 2.3


def likelihoods_that_underflow():
    chances = (torch.rand(32, 12) / 5 + 0.1).to(Run.device, HALF)
    likelihoods = widened(chances).prod(-1)  # precision_lost from 2.3
    likelihoods.float().tolist()


def tiny_differences():
    kept = (1 - torch.rand(64) * 1e-5).to(Run.device, torch.float32 if Run.is_fixed else HALF)
    (1 - kept).tolist()  # precision_lost from 2.3


IN_BFLOAT16 = [noise_schedule, preference_margins, rotary_frequencies, variance_from_two_means, running_total, times]
IN_BFLOAT16 += [accumulated_gradients, advantages, distances_on_a_diagonal, a_result_that_is_resized]
WITH_NEW_KERNELS = [total_of_an_evaluation, likelihoods_that_underflow, tiny_differences, small_logarithm]
WITH_NEW_KERNELS += [gradients_without_a_scaler, gradients_that_are_applied_by_hand]
LAYERS = {rotary_frequencies: [Rotary], variance_from_two_means: [Norm]}


@pytest.fixture(params=IN_BFLOAT16 + WITH_NEW_KERNELS)
def fault(request, device, monkeypatch):
    if request.param in WITH_NEW_KERNELS and device == "cpu" and has("torch", "<2.3"):
        pytest.skip("this release has too few half-precision kernels for the CPU")
    monkeypatch.setattr(Run, "device", device)
    return request.param


def test_each_cause_gives_one_finding_with_both_of_its_lines(fault):
    report = diagnosed(fault, precision=True)
    assert found_in(report) == marked_in(fault, *LAYERS.get(fault, []))
    for number in lines_marked("ROUNDED", fault):
        assert f"rounded to bfloat16 at {__file__}:{number}" in report.findings[0].message


def test_the_fix_by_hand_ends_the_finding(fault, monkeypatch):
    monkeypatch.setattr(Run, "is_fixed", True)
    assert not diagnosed(fault, precision=True).findings


@pytest.mark.parametrize(
    "fault, words",
    [
        (rotary_frequencies, ["in 0: this polar amplifies bfloat16", "keep Rotary.frequencies in float32"]),
        (accumulated_gradients, ["builds up", "add the gradients up in float32"]),
        pytest.param(likelihoods_that_underflow, ["too small for float16"], marks=needs("torch", ">=2.3")),
    ],
)
def test_the_advice_fits_the_cause(fault, words, monkeypatch):
    monkeypatch.setattr(reads, "is_on_the_host", lambda tensor: False)  # The CPU stands in for a GPU.
    (finding,) = diagnosed(fault, precision=True).findings
    assert [each for each in words if each not in str(finding)] == []
