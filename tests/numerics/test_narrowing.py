"""A narrowing that destroys information keeps its error. One that only rounds is the cast by hand."""

import itertools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from helpers import needs, refused, stands

pytestmark = pytest.mark.current_stack
BF16, HALF, SINGLE, DOUBLE = torch.bfloat16, torch.float16, torch.float32, torch.float64
TIMES, NOISE = 1.7e9 + torch.arange(60, dtype=DOUBLE), torch.randn(60, generator=torch.Generator(), dtype=DOUBLE)
POSITIONS = 1000 + torch.arange(60.0)[:, None] // 4
PRICES = 4000 + torch.linspace(0, 12, 64)
ANGLES = np.arange(8)[:, None] / 10000 ** (np.arange(0, 64, 2) / 64)


def table(*columns):
    return torch.stack(columns, 1)


def evaluating(norm):
    norm.running_mean.fill_(4006), norm.running_var.fill_(12)
    return norm.eval()


DESTROYED = [
    ("Unix times", nn.Linear(2, 2), table(TIMES, NOISE)),
    ("Unix times", nn.Linear(2, 2).to(BF16), table(NOISE, TIMES.masked_fill(NOISE > 1, torch.nan))),
    ("Unix times", nn.Linear(2, 2), table(NOISE[:8], 5e11 + torch.arange(8).double())),
    ("Unix times", nn.Linear(900, 2), torch.cat([NOISE[:, None].expand(60, 899), TIMES[:, None]], 1).repeat(9, 1)),
    ("Unix times", nn.Conv1d(2, 2, 1), table(TIMES, NOISE).T[None]),
    ("Unix times", nn.LSTM(2, 2), table(TIMES, NOISE)[:, None]),
    ("Unix times", nn.Linear(1, 2), 1 + 1e-10 * torch.arange(60.0).double()[:, None]),
    ("Unix times", nn.Linear(1, 2), 1.7e9 + torch.arange(86400.0).double()[:, None]),
    ("Unix times", nn.Linear(2, 2), table(NOISE, 20240101 + torch.arange(60.0).double() % 31)),
    ("magnify", nn.BatchNorm1d(30).to(BF16), table(*[NOISE] * 29, 2018 + torch.arange(60) % 6).float()),
    ("positions", nn.Linear(1, 2).to(BF16), torch.arange(1000.0, 1016)[:, None]),
    ("positions", nn.Linear(1, 2).to(HALF), torch.arange(9000.0, 9016).repeat(9000)[:, None]),
    ("magnify", nn.LayerNorm(64).to(BF16), PRICES[None]),
    ("magnify", nn.GroupNorm(2, 4).to(BF16), PRICES.expand(2, 4, 64)),
    ("magnify", nn.BatchNorm1d(1).to(BF16), PRICES[:, None]),
    ("magnify", evaluating(nn.BatchNorm1d(1)).to(BF16), PRICES[30:31, None]),
    ("magnify", nn.InstanceNorm1d(1, affine=True).to(BF16), PRICES[None, None]),
    ("magnify", nn.LayerNorm(64), 1e7 + torch.linspace(0, 1, 64, dtype=DOUBLE)[None]),
]
ROUNDED = [
    (nn.Linear(3, 2), table(NOISE, TIMES[:1].expand(60), 1.6e9 + NOISE * 1e7)),
    (nn.Linear(2, 2), table(NOISE, 1e9 * (1 + 1e-15 * NOISE))),
    (nn.Linear(64, 2), torch.from_numpy(np.hstack([np.sin(ANGLES), np.cos(ANGLES)]))),
    (nn.Linear(1, 2).to(BF16), torch.arange(0.0, 1000, 3)[:, None]),
    (nn.Linear(2, 2).to(BF16), table(NOISE, 2000 + torch.arange(60) % 9).float()),
    (nn.Linear(1, 2).to(BF16), torch.tensor([[990.0], [991], [993], [999]])),
    (nn.Conv1d(1, 2, 1).to(BF16), torch.arange(240.0, 256)[None, None]),
    (nn.LayerNorm(60).to(BF16), NOISE.float()[None] + 2000 * torch.eye(60)[0]),
    (nn.LayerNorm(60).to(BF16), torch.stack([torch.full((60,), 200.3), NOISE.float()])),
    (nn.BatchNorm1d(4096).to(BF16), torch.randn(2, 4096, generator=torch.Generator())),
    (nn.Linear(1, 2), 1.7e9 + 3600 * torch.arange(900.0).double()[:, None]),
    (nn.BatchNorm1d(1).to(BF16).eval(), NOISE[:1, None].float()),
    (nn.Linear(2, 2).to(BF16), torch.zeros(0, 2)),
]


@pytest.mark.parametrize(("reason", "layer", "x"), DESTROYED)
def test_the_error_stands_also_after_warm_ups_that_show_nothing(reason, layer, x, device):
    layer, x = layer.to(device), x.to(device)
    forward = lambda x: layer(x)  # noqa: E731
    with torch.no_grad():
        for value in [0, 1, 0.5] * 3:
            forward(torch.full_like(x, value))
        with stands((RuntimeError, ValueError)) as caught:
            forward(x)
    assert reason in caught.notes and "offset" in caught.notes


@pytest.mark.parametrize(("layer", "x"), ROUNDED)
def test_a_look_alike_is_the_cast_by_hand(layer, x, device):
    layer, x = layer.to(device), x.to(device)
    assert torch.equal(layer(x), layer(x.to(layer.weight.dtype)))


def test_writes_attention_and_losses_share_the_test(device):
    times, index = TIMES.to(device), torch.arange(60, device=device)
    x = times.new_ones(60, 1, dtype=SINGLE).requires_grad_()
    for fault in [
        lambda: torch.zeros(60, device=device).index_put_((index,), times),
        lambda: torch.zeros(60, dtype=BF16, device=device).scatter_(0, index, 1000.0 + index // 4),
        lambda: F.scaled_dot_product_attention(x, x, times[:, None]),
        lambda: F.cross_entropy(x.T, index[:1], times),
    ]:
        with refused("", "offset"):
            fault()


@needs("torch", "<2.16")
def test_integer_targets_that_would_merge(notices):
    with stands(RuntimeError):
        F.huber_loss(torch.zeros(60, requires_grad=True), TIMES.long()).backward()
    assert "Unix times" in notices[0]


def test_float64_is_tested_at_every_call_but_a_late_batch_may_be_tiny(device):
    layer, noise = nn.Linear(1, 2).to(device), NOISE[:, None].to(device)
    forward = lambda x: layer(x)  # noqa: E731
    with torch.no_grad():
        *_, last = [forward(noise * size) for size in [*[1] * 9, 1e-60]]
        with refused("same dtype", "Unix times"):
            forward(TIMES[:, None].to(device))
    assert torch.equal(last[0], layer.bias)


def test_positions_are_tested_for_as_long_as_they_grow(device):
    cache, slots, reached = torch.zeros(16, dtype=BF16, device=device), torch.arange(16, device=device), 0
    with refused("dtypes match", "positions"), torch.no_grad():
        for reached in range(0, 999, 16):
            cache[slots] = slots.float() + reached
    assert reached == 256


@pytest.mark.parametrize(
    ("layer", "dtype", "x", "backend"),
    [
        (nn.Linear(1, 2), SINGLE, TIMES[:, None], "aot_eager"),
        (nn.Linear(1, 2), BF16, POSITIONS, "aot_eager"),
        (nn.LayerNorm(60), BF16, PRICES[None, :60], "aot_eager"),  # Inductor's own norm takes the mixed dtypes.
        pytest.param(nn.Linear(1, 2), SINGLE, TIMES[:, None], "inductor", marks=pytest.mark.slow),
        pytest.param(nn.Linear(1, 2), BF16, POSITIONS, "inductor", marks=pytest.mark.slow),
    ],
)
def test_a_graph_raises_as_it_runs(layer, dtype, x, backend, device):
    torch._dynamo.reset()
    layer, noise = layer.to(device, dtype).requires_grad_(False), NOISE.view(x.shape).to(device, x.dtype)
    compiled = torch.compile(layer, backend=backend, fullgraph=True, dynamic=backend == "aot_eager")
    torch.testing.assert_close(compiled(noise), layer(noise.to(dtype)))
    if device == "cpu":  # On a GPU the assertion would spoil the device.
        with stands(RuntimeError, "offset"):
            compiled(x)


def test_under_vmap():
    layer = nn.Linear(1, 2)
    with refused("dtype", "Unix times"):
        torch.func.vmap(layer)(torch.stack([NOISE, TIMES])[..., None])


def peak(call):
    """The most bytes that the call holds at once."""
    with torch.profiler.profile(profile_memory=True) as profile:
        call()
    events = [each for each in profile.profiler.kineto_results.events() if each.name() == "[memory]"]
    return max(
        itertools.accumulate((each.nbytes() for each in sorted(events, key=lambda each: each.start_ns())), initial=0)
    )


@pytest.mark.parametrize(("given", "dtype"), [(SINGLE, BF16), (SINGLE, HALF), (DOUBLE, SINGLE)])
@pytest.mark.parametrize("with_gradients", [False, True])
def test_a_repair_takes_little_more_memory_than_the_cast_by_hand(given, dtype, with_gradients):
    layer = nn.Linear(2048, 2).to(dtype)
    x = torch.rand(2048, 2048, dtype=given).T.requires_grad_(with_gradients)
    assert peak(lambda: layer(x)) <= 1.5 * peak(lambda: layer(x.to(dtype)))


def test_a_write_into_a_large_total_copies_only_a_sample():
    total, index, terms = torch.zeros(4096, 2048, dtype=BF16), torch.arange(1024), torch.randn(1024, 2048)
    assert peak(lambda: total.index_add_(0, index, terms)) <= 1.5 * terms.numel() * 2


def test_the_look_at_a_healthy_fused_step_takes_less_memory_than_the_weight():
    weight = torch.zeros(2048, 2048, dtype=HALF, requires_grad=True)
    optimizer, weight.grad = torch.optim.AdamW([weight], fused=True), torch.ones_like(weight)
    optimizer.step()
    assert peak(optimizer.step) <= weight.numel() * 2 and weight.dtype is HALF
    weight.grad[-1, -1], optimizer.state[weight]["exp_avg_sq"][-1, -1] = 1e-4, 0
    optimizer.step()
    assert weight.dtype is SINGLE
