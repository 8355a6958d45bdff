"""A repair leaves the statistics, gradients, random stream and memory of the program that is corrected by hand."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from helpers import same, stands, toy_llama

pytestmark = pytest.mark.current_stack
BF16, HALF, SINGLE, DOUBLE = torch.bfloat16, torch.float16, torch.float32, torch.float64


@pytest.mark.parametrize("shape", [(32, 4), (8, 4, 3), (8, 4, 3, 3)])
@pytest.mark.parametrize(
    ("given", "dtype", "affine"),
    [(DOUBLE, SINGLE, True), (DOUBLE, SINGLE, False), (SINGLE, DOUBLE, True), (SINGLE, BF16, True), (BF16, HALF, True)],
)
def test_batch_norm(shape, given, dtype, affine, device, notices):
    def trained(cast):
        torch.manual_seed(0)
        norm = (nn.BatchNorm2d if len(shape) == 4 else nn.BatchNorm1d)(4, affine=affine).to(device, dtype)
        x = (torch.randn(shape, device=device) + 3).to(given).requires_grad_()
        for _ in range(3):
            norm(cast(x)).float().pow(3).mean().backward()
        # Without weights CUDA takes any input in evaluation, so there is nothing to repair.
        evaluated = norm.eval()(cast(x) if affine or device == "cpu" else x.to(dtype))
        return norm.state_dict(), x.grad, [weight.grad for weight in norm.parameters()], evaluated

    same(trained(lambda x: x), trained(lambda x: x.to(dtype)))
    assert notices


@pytest.mark.parametrize(("tokens", "weight"), [(65_519, None), (65_520, None), (2000, 40.0)])
def test_the_gradient_of_a_float16_mean(tokens, weight, device, notices):
    torch.manual_seed(0)
    labels = torch.randint(6, (tokens,), device=device)
    logits = (F.one_hot(labels, 6) * 3).half().requires_grad_()
    weights = weight and torch.full((6,), weight, device=device)
    losses = (
        F.cross_entropy(logits, labels, weight and weights.half()),
        F.cross_entropy(logits.float(), labels, weights),
    )
    got, want = (torch.autograd.grad(loss * 1024, logits)[0].float() for loss in losses)
    assert (got - want).norm() < 0.02 * want.norm() and bool(notices) == (tokens != 65_519)


def test_running_out_of_memory_in_a_cast(device, notices):
    layer, row = nn.Linear(4, 2).to(device), torch.ones(1, 4, dtype=BF16, device=device)
    forward = lambda rows: layer(row.expand(rows, 4))  # noqa: E731
    with torch.no_grad():
        with stands(RuntimeError, match=r"out of memory|can't allocate memory"):
            forward(2**44)
        assert len(forward(8)) == 8 and not any("failed" in notice for notice in notices)


@pytest.mark.parametrize("repeats", [1, 50_000], ids=["whole", "in pieces"])
def test_bfloat16_saturates_finite_values_and_keeps_the_others(repeats, device):
    x = torch.tensor([torch.finfo(SINGLE).min, torch.inf, -torch.inf, torch.nan, 1.5], device=device)[:, None]
    want = torch.tensor([torch.finfo(BF16).min, torch.inf, -torch.inf, torch.nan, 1.5], device=device)[:, None]
    x, want = x.repeat(repeats, 1), want.repeat(repeats, 1)
    for each in x, x.clone().requires_grad_():
        got = F.linear(each, torch.ones(1, 1, dtype=BF16, device=device))
        torch.testing.assert_close(got.float(), want, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("with_gradients", [False, True])
def test_a_bfloat16_model_with_float32_norms_never_waits(with_gradients, device, notices, monkeypatch):
    model, ids = toy_llama(num_hidden_layers=32).to(device, BF16), torch.ones(1, 8, dtype=torch.int64, device=device)
    for name, weight in model.named_parameters():
        weight.data = weight.data.float() if "norm" in name else weight.data
    waits = []
    for name in "item", "tolist", "__bool__":
        read = getattr(torch.Tensor, name)
        monkeypatch.setattr(torch.Tensor, name, lambda tensor, read=read: waits.append(1) or read(tensor))

    def waits_in_a_forward():
        waits.clear()
        with torch.set_grad_enabled(with_gradients):
            model(ids)
        return len(waits)

    *_, repaired = waits_in_a_forward(), waits_in_a_forward()
    model.to(BF16)
    assert notices and repaired == waits_in_a_forward()  # transformers has reads of its own.
