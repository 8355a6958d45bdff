"""Programs that make infinities and wrap integers on purpose get no finding, and keep their bits."""

import pytest
import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

import dtype_autofix
from helpers import needs
from support.findings import diagnosed, gaps_in


def training():
    model = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.Dropout(), nn.Linear(8, 8))
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(3):
        with torch.autocast("cpu", torch.bfloat16):
            scores = model(torch.randn(8, 8))
        weights = scores.float().masked_fill(torch.ones(8, 8).triu(1).bool(), -torch.inf).softmax(-1)
        torch.where(weights > 0, weights.detach().log(), 0.0)
        weights.square().sum().backward()
        optimizer.step()
    references = [StorageWeakRef(each.untyped_storage()) for each in (scores, weights)]
    del scores, weights
    assert all(reference.expired() for reference in references), "a tensor is kept alive"
    return [weight.tolist() for weight in model.parameters()]


def composite_operators():
    x = torch.randn(3, 5, 16)
    with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16):
        results = torch.einsum("abc,adc->abd", x, x), nn.functional.pad(x.bfloat16(), (1, 1), "reflect")
    return [(each.dtype, each.tolist()) for each in results], x.as_subclass(type("Image", (torch.Tensor,), {})).tolist()


def deliberate_infinities():
    x, hidden = torch.tensor([45.0, 1, -45, 2]).half(), torch.tensor([True, True, False, False])
    if torch.__version__ >= "2.3":  # Before that, the CPU lacks these kernels for float16, and 0 * -1e9 is NaN.
        (x.pow(3) * 0.04).tanh()
        1 / (1 + (-x).exp())
        torch.where(x > 10, x, x.exp().log1p())
        hidden.half() * -1e9
    x.masked_fill(hidden, -1e4) / 0.07
    torch.ones(2) * torch.nan
    nn.Linear(64, 64, device="meta").to_empty(device="cpu").half()
    x[:2].bfloat16() / torch.tensor([301, 417])


def deliberate_wraps():
    a, b = torch.tensor([7, 1], dtype=torch.uint8), torch.tensor([5, 3], dtype=torch.uint8)
    torch.where(a > b, a - b, b - a)
    ((a & 15) - 8).to(torch.int8)
    torch.sub(a, b // 3, out=a)
    return a.tolist()


def averages_of_a_frozen_weight():
    frozen, master = torch.randn(64).bfloat16(), torch.rand(64) + 1
    average, other_average, rounded = frozen.clone(), frozen.clone(), master.bfloat16()
    master = rounded.float()
    for _ in range(50):
        average.mul_(0.999).add_(frozen, alpha=0.001)
        other_average = other_average * 0.999 + frozen * 0.001
        rounded.copy_(master := master + 1e-4)
    return average.tolist()


def a_trace_with_a_constant():
    return torch.jit.trace(lambda x: x * 2.0, torch.ones(2))(torch.ones(2)).tolist()


def a_loss_with_a_small_term():
    loss = torch.ones((), requires_grad=True).bfloat16()
    return (loss + 0.001 * loss).item()


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    "program",
    [
        training,
        composite_operators,
        deliberate_infinities,
        deliberate_wraps,
        averages_of_a_frozen_weight,
        a_trace_with_a_constant,
        a_loss_with_a_small_term,
    ],
)
def test_there_is_no_finding_and_no_bit_changes(program):
    plain = program(), torch.rand(1).item()
    torch.manual_seed(0)
    with dtype_autofix.diagnose() as report:
        watched = program(), torch.rand(1).item()
    assert watched == plain and not report.findings and not gaps_in(report)


@needs("torch", ">=2.3")
def test_a_scaler_from_before_the_block_may_overflow_and_an_idle_one_hides_nothing():
    model, scaler = nn.Linear(4, 4), torch.amp.GradScaler("cpu", 2.0**30)

    def step(scale):
        with torch.autocast("cpu", torch.float16):
            loss = model(torch.ones(2, 4)).float().sum()
        scale(loss).backward()

    assert not diagnosed(step, lambda loss: scaler.scale(loss)).findings and not model.weight.grad.isfinite().all()
    scaler.step(torch.optim.SGD(model.parameters(), 0.1)), scaler.update()
    model.zero_grad()
    assert [each.kind for each in diagnosed(step, lambda loss: loss * 2.0**30).findings] == ["overflow"]
